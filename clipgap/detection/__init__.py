"""CLIP the Gap (Vidit et al., CVPR 2023): a C4 Faster R-CNN on CLIP, with semantic augmentation."""
