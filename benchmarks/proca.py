"""ProCA workloads at the published sizes. See run.py for the builder interface."""

from functools import partial

import torch
from detectron2.modeling import build_model

from benchmarks import reference_proca as reference
from benchmarks.stepping import RepeatedBatches, build_step_function
from clipgap import load_config
from clipgap.backbones.networks import convert_timm_resnet
from clipgap.engine.solver import build_optimizer
from clipgap.engine.trainer import Training
from proca_seg.modeling.objectives import ContrastAdaptation

CONFIG = "proca/gta5_to_cityscapes"
SOURCE_SIZE, TARGET_SIZE = (720, 1280), (512, 1024)


def build_reference_segmenters(cfg):
    """Return the reference network with random weights, and its random prototype banks."""
    torch.manual_seed(0)
    num_classes, device = len(cfg.DATA.CLASSES), cfg.MODEL.DEVICE
    network = reference.ReferenceDeepLab(cfg.MODEL.TIMM.NAME.partition(".")[0], num_classes)
    banks = {
        level: reference.ReferencePrototypes(
            torch.rand(num_classes, channels).to(device),
            torch.full([num_classes], 100.0, device=device),
        )
        for level, channels in (("feature", 2048), ("output", num_classes))
    }
    return network.to(device), banks


@torch.no_grad()
def build_optimized_segmenter(cfg):
    """Return the objective with the weights and prototypes of `build_reference_segmenters`."""
    (network, banks), segmenter = build_reference_segmenters(cfg), build_model(cfg)
    resnet = network.resnet
    resnet.act1, resnet.pretrained_cfg = resnet.relu, {"mean": [], "std": []}
    segmenter.backbone.load_pretrained(convert_timm_resnet(resnet))
    for name, parameter in segmenter.sem_seg_head.named_parameters():
        parameter.copy_(torch.stack([getattr(conv, name) for conv in network.head]))
    objective = ContrastAdaptation(cfg, segmenter).to(cfg.MODEL.DEVICE)
    for level, bank in banks.items():
        counts = bank.counts[:, None].double()
        objective.prototypes[level].initialize(torch.cat([counts * bank.means, counts], dim=1))
    return objective


def generate_labels(size, num_classes, patch_size):
    """Return labels [1, H, W] in square patches, uniform over the classes and the ignore index."""
    patches = torch.randint(num_classes + 1, [-(-length // patch_size) for length in size])
    patches[patches == num_classes] = reference.IGNORE_INDEX
    labels = patches.repeat_interleave(patch_size, 0).repeat_interleave(patch_size, 1)
    return labels[None, : size[0], : size[1]]


def build_proca_loss_workload(optimized, overrides):
    """Run both levels' prototype update and contrastive loss, forward and backward.

    Both implementations run in fp32.
    """
    cfg = load_config(CONFIG, overrides)
    num_classes, device = len(cfg.DATA.CLASSES), cfg.MODEL.DEVICE
    if optimized:
        objective = build_optimized_segmenter(cfg)
        del objective.segmenter
        compute_losses = objective.compute_contrast_losses
    else:
        compute_losses = partial(
            reference.compute_contrast_losses, build_reference_segmenters(cfg)[1]
        )
    torch.manual_seed(1)
    domains = []
    for height, width in (SOURCE_SIZE, TARGET_SIZE):
        size = height // 8, width // 8
        # Use the memory format that each implementation's backbone produces.
        memory_format = torch.channels_last if optimized else torch.contiguous_format
        features = torch.randn(1, 2048, *size).relu_().to(device, memory_format=memory_format)
        logits, labels = torch.randn(1, num_classes, *size), generate_labels(size, num_classes, 5)
        domains.append(
            (features.requires_grad_(), logits.to(device).requires_grad_(), labels.to(device))
        )

    def run_workload():
        loss = sum(compute_losses(*domains).values())
        torch.autograd.grad(loss, [x for domain in domains for x in domain[:2]])
        return loss

    return run_workload


def build_proca_step_workload(optimized, overrides):
    cfg = load_config(CONFIG, overrides)
    torch.manual_seed(1)
    source, target = (
        torch.randint(256, (1, 3, *size), dtype=torch.uint8) for size in (SOURCE_SIZE, TARGET_SIZE)
    )
    labels = generate_labels(SOURCE_SIZE, len(cfg.DATA.CLASSES), 40)
    if optimized:
        objective = build_optimized_segmenter(cfg)
        batch = {
            "source": [{"image": source[0], "sem_seg": labels[0].byte()}],
            "target": [{"image": target[0]}],
        }
        optimizer = build_optimizer(cfg, objective, objective.segmenter.backbone.parameters())
        return build_step_function(
            Training(objective, RepeatedBatches([batch]), optimizer, cfg.SOLVER.MAX_ITER), cfg
        )
    network, banks = build_reference_segmenters(cfg)
    param_groups = [
        {"params": network.resnet.parameters()},
        {"params": network.head.parameters(), "lr": 5e-3},
    ]
    optimizer = torch.optim.SGD(param_groups, 5e-4, momentum=0.9, weight_decay=5e-4)

    def run_workload():
        inputs = (x.to(cfg.MODEL.DEVICE) for x in (source, labels, target))
        loss = reference.compute_adaptation_loss(network, banks, *inputs)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return run_workload
