import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import roi_align

from clipgap.detection.modeling.roi_align import align_rois, compute_axis_weights, pool_rois
from tests.helpers import compute_relative_error


def compute_roi_align(features, rois, output_size, sampling_ratio=0):
    image_indices, x0, y0, x1, y1 = rois.unbind(dim=1)
    row_weights = compute_axis_weights(y0, y1, output_size, features.shape[2], sampling_ratio)
    column_weights = compute_axis_weights(x0, x1, output_size, features.shape[3], sampling_ratio)
    return pool_rois(features, image_indices.long(), row_weights, column_weights)


# Multiples of 1/8 put many sampling points exactly on the interpolation's boundary cases.
COORDINATES = st.integers(-120, 240).map(lambda eighths: eighths / 8)
SIDE_LENGTHS = st.one_of(st.integers(0, 400).map(lambda eighths: eighths / 8), st.floats(1e-4, 0.3))
ROIS = st.tuples(st.integers(0, 1), COORDINATES, COORDINATES, SIDE_LENGTHS, SIDE_LENGTHS)


@given(
    rois=st.lists(ROIS, max_size=6),
    feature_size=st.tuples(st.integers(1, 12), st.integers(1, 12)),
    output_size=st.sampled_from([1, 2, 4, 14]),
    sampling_ratio=st.sampled_from([0, 0, 2]),
)
def test_pool_rois_values_and_gradients_match_torchvision(
    rois, feature_size, output_size, sampling_ratio
):
    torch.manual_seed(0)
    features = torch.randn(2, 3, *feature_size, dtype=torch.float64, requires_grad=True)
    rois = torch.tensor(rois, dtype=torch.float64).view(-1, 5)
    rois[:, 3:] += rois[:, 1:3]
    actual = compute_roi_align(features, rois, output_size, sampling_ratio)
    expected = roi_align(features, rois, output_size, 1, sampling_ratio, aligned=True)
    torch.testing.assert_close(actual, expected)
    grad_output = torch.randn_like(expected)
    gradients = (torch.autograd.grad(x, features, grad_output)[0] for x in (actual, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_pool_rois_accumulates_small_gradient_terms_in_half_precision(device, dtype):
    features = torch.ones(1, 8, 4, 4, dtype=dtype, device=device, requires_grad=True)
    rois = torch.tensor([[0.0, 0.5, 0.5, 3.5, 3.5]], device=device).repeat(300, 1)
    pooled = compute_roi_align(features, rois, 14)
    assert pooled.dtype == dtype and pooled.is_contiguous(memory_format=torch.channels_last)
    pooled.backward(torch.ones_like(pooled))
    fp32_features = features.detach().float().requires_grad_()
    roi_align(fp32_features, rois, 14, aligned=True).sum().backward()
    assert compute_relative_error(features.grad, fp32_features.grad) < 0.01


def test_align_rois_matches_torchvision_on_each_device(device):
    features = torch.randn(2, 5, 9, 13, device=device)
    boxes = [torch.tensor(x, device=device) for x in ([[3.0, 4, 50, 60]], [[-9.0, 2, 30, 99]] * 2)]
    expected = torchvision.ops.roi_align(
        features.cpu(), [x.cpu() for x in boxes], 5, 1 / 8, 0, True
    )
    torch.testing.assert_close(align_rois(features, boxes, 8, 5, 0).cpu(), expected)
