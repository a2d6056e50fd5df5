import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

from benchmarks import reference_prompts as reference
from clipgap import MixStyle, train
from clipgap.classification.data.batches import PairedDomainBatches
from clipgap.errors import UserError
from clipgap.hooks.mixstyle import mix_styles
from tests.classification_data import VIT, build_linear_config
from tests.helpers import build_tiny_config, compute_relative_error
from tests.segmentation_data import build_proca_config


@given(st.tuples(*[st.integers(1, 5)] * 3, st.integers(2, 5)), st.integers(0, 99))
def test_mix_styles_values_and_gradients_match_reference(shape, seed):
    torch.manual_seed(seed)
    x = (3 + 2 * torch.randn(shape, dtype=torch.float64)).requires_grad_()
    mix_args = (torch.randperm(len(x)), torch.rand(len(x)).double())
    grad_output = torch.randn(shape)
    actual, expected = mix_styles(x, *mix_args), reference.mix_styles(x, *mix_args)
    gradients = [torch.autograd.grad((y * grad_output).sum(), x)[0] for y in (actual, expected)]
    assert compute_relative_error(actual, expected) < 1e-9
    assert compute_relative_error(*gradients) < 1e-9
    assert (
        compute_relative_error(mix_styles(x.flatten(2).mT, *mix_args), expected.flatten(2).mT)
        < 1e-9
    )


def test_mix_styles_preserves_dtype_and_memory_format(device):
    x = (50 + torch.randn(4, 8, 9, 9)).to(device, torch.bfloat16, memory_format=torch.channels_last)
    mix_args = torch.randperm(4, device=device), torch.rand(4, device=device)
    actual = mix_styles(x, *mix_args)
    assert actual.dtype == x.dtype and actual.stride() == x.stride()
    assert compute_relative_error(actual, reference.mix_styles(x.float(), *mix_args)) < 0.004


def test_mixstyle_skips_batch_size_one_and_is_finite_on_1x1_feature_map():
    hook, single_sample = MixStyle([], probability=1), torch.randn(1, 3, 4, 4)
    assert hook(single_sample) is single_sample and hook(torch.randn(4, 3, 1, 1)).isfinite().all()


def test_mixstyle_attaches_to_any_module_and_runs_only_in_training():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 3))
    x = torch.randn(8, 3, 9, 9)
    baseline_output, state_keys = model(x), list(model.state_dict())
    MixStyle(["1"]).attach(model)
    torch.manual_seed(0)
    assert 70 < sum(torch.equal(model(x), baseline_output) for _ in range(200)) < 130
    assert all(torch.equal(model.eval()(x), baseline_output) for _ in range(20))
    assert list(model.state_dict()) == state_keys and len(model) == 3
    with pytest.raises(
        UserError, match=r"'layer1', but the network has no such submodule.*: 0, 1, 2"
    ):
        MixStyle(["layer1"]).attach(model)


def test_cross_domain_mixstyle_pairs_samples_from_opposite_batch_halves():
    x = torch.randn(6, 1, 8, 8) + 100 * torch.arange(6.0)[:, None, None, None]
    mixed = MixStyle([], probability=1, cross_domain=True, replace=True)(x)
    partner_indices = (mixed.mean(dim=(1, 2, 3)) / 100).round().tolist()
    assert sorted(partner_indices[:3]) == [3, 4, 5] and sorted(partner_indices[3:]) == [0, 1, 2]


@pytest.mark.parametrize("process_count", [1, 2])
def test_paired_domain_batches_have_one_distinct_domain_per_half(process_count):
    domains = np.array(["a"] * 50 + ["b"] * 3 + ["c"] * 20)
    epoch = PairedDomainBatches(domains, None, 8, seed=0, domains=list(domains)).sample_epoch(0)
    for batch in domains[epoch[:, ::process_count]]:
        first_domains, second_domains = map(set, np.split(batch, 2))
        assert len(first_domains) == len(second_domains) == 1 and first_domains != second_domains
    assert set(domains[epoch].ravel()) == {"a", "b", "c"}


def build_vit_config(output_directory, *overrides):
    return build_linear_config(output_directory, *VIT, "MIXSTYLE.STAGES", "[block1]", *overrides)


def build_source_only_proca_config(output_directory, *overrides):
    return build_proca_config(output_directory, "PROCA.TARGET", "[]", *overrides)


@pytest.mark.parametrize(
    "build_config",
    [build_linear_config, build_vit_config, build_tiny_config, build_source_only_proca_config],
)
def test_mixstyle_changes_trained_weights_in_every_task_without_adding_parameters(
    build_config, tmp_path
):
    baseline_weights, mixstyle_weights = (
        load_file(
            train(build_config(tmp_path / str(run_index), "MODEL.ENCODER.HOOKS", hooks, *overrides))
        )
        for run_index, hooks, overrides in [
            (0, "[]", ()),
            (1, "[MixStyle]", ("MIXSTYLE.PROBABILITY", 1)),
        ]
    )
    assert baseline_weights.keys() == mixstyle_weights.keys()
    assert any(
        not torch.equal(baseline_weights[key], mixstyle_weights[key]) for key in baseline_weights
    )
    with pytest.raises(UserError, match=r"MIXSTYLE\.PROBABILITY was 1"):
        train(build_config(tmp_path / "1", "MODEL.ENCODER.HOOKS", "[MixStyle]"))


def test_cross_domain_mixstyle_raises_when_domains_cannot_be_paired(tmp_path):
    overrides = "MIXSTYLE.CROSS_DOMAIN", "True"
    with pytest.raises(UserError, match="only classifiers pair images"):
        build_tiny_config(tmp_path, *overrides)
    with pytest.raises(UserError, match="requires two or more domains"):
        train(build_linear_config(tmp_path, *overrides, "DATASETS.TRAIN", "[shapes/dark]"))
    with pytest.raises(UserError, match="even number"):
        train(build_linear_config(tmp_path, *overrides, "SOLVER.IMS_PER_BATCH", 3))
