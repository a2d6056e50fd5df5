"""CLIP the Gap workloads at the published sizes. See run.py for the builder interface."""

import itertools
from dataclasses import replace

import torch
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from open_clip import tokenize

from benchmarks.model_pairs import build_optimized_model, build_reference_model
from benchmarks.reference_detection import ReferenceAugmentationLearner
from benchmarks.stepping import RepeatedBatches, build_step_function
from clipgap import load_config
from clipgap.clip.towers import build_image_tower, build_text_tower
from clipgap.data.loader import load_samples
from clipgap.detection.semantic_augmentation.learner import compute_augmentation_losses
from clipgap.detection.semantic_augmentation.stage import AugmentationStage
from clipgap.engine.solver import build_optimizer
from clipgap.engine.task import load_split
from clipgap.engine.trainer import Training
from clipgap.precision import autocast

HEIGHT, WIDTH, NUM_BOXES = 600, 1067, 18
NUM_HELD_OUT_CROPS = 32


def generate_sample(cfg):
    generator = torch.Generator().manual_seed(0)
    image = torch.randint(256, (3, HEIGHT, WIDTH), dtype=torch.uint8, generator=generator)
    corners = torch.rand(NUM_BOXES, 2, generator=generator) * torch.tensor(
        [WIDTH - 200, HEIGHT - 200]
    )
    sizes = 16 + 184 * torch.rand(NUM_BOXES, 2, generator=generator)
    boxes = Boxes(torch.cat([corners, corners + sizes], dim=1))
    classes = torch.arange(NUM_BOXES) % len(cfg.DATA.CLASSES)
    instances = Instances((HEIGHT, WIDTH), gt_boxes=boxes, gt_classes=classes)
    return {"image": image, "instances": instances}


def build_detect_workload(optimized, overrides, precision="auto"):
    cfg = load_config("sdgod_day_clear", overrides)
    model = (build_optimized_model if optimized else build_reference_model)(cfg).eval()
    batch = [generate_sample(cfg)]

    def assert_proposal_count(module, inputs, output):
        assert len(output[0][0]) == cfg.MODEL.RPN.POST_NMS_TOPK_TEST

    model.proposal_generator.register_forward_hook(assert_proposal_count)

    def run_workload():
        with torch.no_grad(), autocast(precision if optimized else "fp32", model.device):
            model(batch)

    return run_workload


def build_detect_fp32_workload(optimized, overrides):
    return build_detect_workload(optimized, overrides, "fp32")


def build_train_step_workload(optimized, overrides):
    cfg = load_config("sdgod_day_clear", overrides)
    augmentations, batch = 0.1 * torch.randn(15, 1024, 14, 14), [generate_sample(cfg)]
    build_model = build_optimized_model if optimized else build_reference_model
    model = build_model(cfg, augmentations).train()

    def assert_roi_count(module, inputs):
        assert len(inputs[0]) == cfg.MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE

    model.roi_heads.box_predictor.bbox_pred.register_forward_pre_hook(assert_roi_count)
    if optimized:
        optimizer = build_optimizer(cfg, model, model.get_pretrained_parameters())
        return build_step_function(
            Training(model, RepeatedBatches([batch]), optimizer, cfg.SOLVER.MAX_ITER), cfg
        )
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, weight_decay=1e-4)

    def run_workload():
        with EventStorage():
            loss = sum(model(batch).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return run_workload


def _build_augmentation_stage(overrides):
    cfg = load_config("sdgod_day_clear", ["MODEL.CLIP.NAME", "RN50-quickgelu", *overrides])
    torch.manual_seed(0)
    return cfg, AugmentationStage(cfg, [load_split(cfg, "daytime_clear_train", 80)])


def build_stage1_workload(optimized, overrides):
    """Take one Adam step on 15 crops of one image. The workload returns the augmentations."""
    cfg, stage = _build_augmentation_stage(overrides)
    device, stage_cfg = torch.device(cfg.MODEL.DEVICE), cfg.SEMANTIC_AUG
    batches = [[item.inputs] for item in load_samples(stage.samples[:32], stage.mapper)]
    if optimized:
        training = replace(stage.build(), batches=RepeatedBatches(batches))
        with autocast(cfg.RUN.PRECISION, device):
            sum(training.model(batches[0]).values()).backward()  # Warm-up; no optimizer step.
        training.optimizer.zero_grad()
        model, run_step = training.model, build_step_function(training, cfg)
    else:
        prompts = [stage_cfg.SOURCE_PROMPT, *stage_cfg.TARGET_PROMPTS]
        text_tower = build_text_tower(cfg.MODEL.CLIP).to(device)
        tokens = tokenize(prompts).to(device)
        image_tower = build_image_tower(cfg.MODEL.CLIP, pretrained=True)
        model = ReferenceAugmentationLearner(
            image_tower, lambda index: text_tower(tokens[[index]]), len(prompts) - 1
        )
        model.to(device).eval()(batches[0][0]["crops"]).backward()
        optimizer = torch.optim.Adam([model.augmentations], stage_cfg.BASE_LR)
        batch_iterator = itertools.cycle(batches)

        def run_step():
            optimizer.zero_grad()
            model(next(batch_iterator)[0]["crops"]).backward()
            optimizer.step()

    def run_workload():
        run_step()
        return model.augmentations

    return run_workload


def build_stage1_loss_workload(optimized, overrides):
    """Compute the fp32 loss of the given augmentations on all (prompt, held-out crop) pairs."""
    _, stage = _build_augmentation_stage(overrides)
    learner = stage.build().model.eval()
    crops = torch.cat(
        [item.inputs["crops"][:2] for item in load_samples(stage.held_out, stage.mapper)]
    )
    assert len(crops) == NUM_HELD_OUT_CROPS
    projections, embeddings = learner.encode(crops)
    crop_indices = torch.arange(len(crops), device=embeddings.device)[None]

    @torch.no_grad()
    def run_workload(augmentations):
        feature_offsets = torch.from_numpy(augmentations).to(embeddings.device)
        augmented = torch.cat(
            [
                learner.embed_augmented(projections, offset[None], crop_indices)
                for offset in feature_offsets
            ]
        )
        losses = compute_augmentation_losses(augmented, embeddings[None], learner.directions)
        return sum(losses.values())

    return run_workload
