import copy

import pytest
import torch
from torch import nn

from clipgap.engine.muon import Muon, is_hidden_matrix
from tests.helpers import compute_relative_error


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        *[(shape, True) for shape in [(32, 16, 3, 3), (64, 16, 1, 1), (32, 64)]],
        *[(shape, False) for shape in [(32,), (32, 1, 5, 5), (4, 64), (1024, 64)]],
    ],
)
def test_is_hidden_matrix(shape, expected):
    assert is_hidden_matrix(torch.empty(shape)) == expected


def test_steps_match_pytorch_muon_and_adamw():
    torch.manual_seed(0)
    layer = nn.Linear(48, 32)
    reference, initial = copy.deepcopy(layer), layer.weight.detach().clone()
    options = {"lr": 0.01, "weight_decay": 0.1}
    optimizers = [
        Muon(layer.parameters(), **options, fused=True),
        torch.optim.Muon([reference.weight], **options, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([reference.bias], **options),
    ]
    for _ in range(3):
        for pair in zip(layer.parameters(), reference.parameters(), strict=True):
            pair[0].grad = torch.randn_like(pair[0])
            pair[1].grad = pair[0].grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(layer.bias, reference.bias)
    # PyTorch orthogonalizes in bf16.
    assert compute_relative_error(layer.weight - initial, reference.weight - initial) < 0.03


def test_loss_scaling_and_overflows_do_not_affect_the_weights():
    torch.manual_seed(0)
    layers, inputs = [nn.Conv2d(16, 16, 1)], torch.randn(3, 4, 16, 5, 5)
    layers.append(copy.deepcopy(layers[0]))
    for layer, is_scaled in zip(layers, (True, False), strict=True):
        optimizer = Muon(layer.parameters(), weight_decay=0, fused=True)
        scaler = torch.GradScaler("cpu", enabled=is_scaled, growth_interval=1)
        for x in [inputs[0] * torch.inf] * is_scaled + list(inputs):
            scaler.scale(layer(x).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    torch.testing.assert_close(*(layer.state_dict() for layer in layers))
