# Base-to-new on UC Merced, and transfer to RSSCN7, scaled down for two CPU cores.
_BASE_: base.yaml
DATA:
  NAMES:
    - agricultural: agricultural land
    - baseballdiamond: baseball diamond
    - denseresidential: dense residential area
    - golfcourse: golf course
    - mediumresidential: medium residential area
    - mobilehomepark: mobile home park
    - parkinglot: parking lot
    - sparseresidential: sparse residential area
    - storagetanks: storage tanks
    - tenniscourt: tennis court
    - aGrass: grassland
    - bField: farmland
    - cIndustry: industrial area
    - dRiverLake: river or lake
    - eForest: forest
    - fResident: residential area
    - gParking: parking lot
DATASETS:
  TRAIN: ["ucmerced:base"]
  TEST: ["ucmerced:base", "ucmerced:new", rsscn7]
CLASSIFIER:
  VIEWS: 4
  EPOCHS: 5  # More epochs do not improve base-class accuracy and reduce new-class accuracy.
DATALOADER:
  NUM_WORKERS: 0
OUTPUT_DIR: output/applenet_ucmerced
