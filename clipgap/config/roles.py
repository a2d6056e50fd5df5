"""Key roles: why a config key is left out of a stage's fingerprint."""

from enum import Enum, auto


class KeyRole(Enum):
    """A key without a role affects training, so changing it invalidates stored results."""

    # Describes the machine (device, precision, workers). It is not stored in model files.
    RUNTIME = auto()
    # Controls logs, checkpoints, caches or reports. It affects no weight and no prediction.
    OUTPUT = auto()
    # Locates or names data. The digests of the loaded data cover its effect.
    DATA_LOCATION = auto()
    # As DATA_LOCATION, for training data: an evaluation config never replaces the model's value.
    TRAINING_DATA = auto()
    # Affects predictions only. It enters the fingerprint when validation selects the weights.
    INFERENCE = auto()
    # Affects scores only. It enters the fingerprint when validation selects the weights.
    EVALUATION = auto()
