# APPLeNet's training images per class.
config: applenet/base_to_new
score: harmonic mean
grid:
  DATA.SHOTS: [16, 1, 4, 8, 32]
