"""BatchNorm with statistics synchronized across processes."""

from detectron2.layers import NaiveSyncBatchNorm
from torch import Tensor, nn

from clipgap.backbones.layers import ConvNorm


class CpuSyncBatchNorm(NaiveSyncBatchNorm):
    def forward(self, x: Tensor) -> Tensor:
        # Without the cast, detectron2 computes the mean of squares in bf16.
        return super().forward(x.to(self.weight.dtype)).to(x.dtype)


def synchronize_norms(module: nn.Module, device: str) -> None:
    # `nn.SyncBatchNorm` is faster, but supports only GPUs.
    norm_class = nn.SyncBatchNorm if device == "cuda" else CpuSyncBatchNorm
    for layer in module.modules():
        if isinstance(layer, ConvNorm):
            sync_norm = norm_class(layer.norm.num_features, layer.norm.eps, layer.norm.momentum)
            sync_norm.load_state_dict(layer.norm.state_dict())
            layer.add_module("norm", sync_norm)
