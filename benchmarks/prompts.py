"""Training step workloads for the prompt learners, with random weights."""

import open_clip
import torch
from detectron2.modeling import build_model

from benchmarks import reference_prompts as reference
from benchmarks.stepping import RepeatedBatches, build_step_function
from clipgap import load_config
from clipgap.clip.towers import build_image_tower, build_text_tower
from clipgap.engine.solver import build_optimizer
from clipgap.engine.trainer import Training
from clipgap.styles.learner import StyleLearner

RANDOM_WEIGHTS = ["MODEL.CLIP.WEIGHTS", "random"]
NUM_PREVIOUS_STYLES = 40
OFFICE_HOME_CLASSES = """Alarm_Clock Backpack Batteries Bed Bike Bottle Bucket Calculator Calendar
    Candles Chair Clipboards Computer Couch Curtains Desk_Lamp Drill Eraser Exit_Sign Fan
    File_Cabinet Flipflops Flowers Folder Fork Glasses Hammer Helmet Kettle Keyboard Knives
    Lamp_Shade Laptop Marker Monitor Mop Mouse Mug Notebook Oven Pan Paper_Clip Pen Pencil
    Postit_Notes Printer Push_Pin Radio Refrigerator Ruler Scissors Screwdriver Shelf Sink Sneakers
    Soda Speaker Spoon TV Table Telephone ToothBrush Toys Trash_Can Webcam"""
PATTERN_NET_BASE_CLASSES = """oil_well runway baseball_field sparse_residential parking_lot
    oil_gas_field wastewater_treatment_plant crosswalk swimming_pool shipping_yard harbor
    intersection forest nursing_home mobile_home_park bridge closed_road coastal_mansion
    golf_course"""


def _parse_class_names(names):
    return [name.replace("_", " ") for name in names.split()]


def _build_sgd_step(parameters, learning_rate, compute_loss):
    optimizer = torch.optim.SGD(parameters, learning_rate, momentum=0.9)

    def run_workload():
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()

    return run_workload


def build_promptstyler_workload(optimized, overrides):
    """Take one style step. Both implementations cache class and previous style embeddings."""
    cfg = load_config("promptstyler/base", RANDOM_WEIGHTS + overrides)
    class_names = _parse_class_names(OFFICE_HOME_CLASSES)
    device, learning_rate = cfg.MODEL.DEVICE, cfg.PROMPTSTYLER.BASE_LR
    torch.manual_seed(0)
    learner = StyleLearner(cfg, class_names).to(device)
    learner.finished.normal_(std=learner.finished.shape[1] ** -0.5)
    if optimized:
        optimizer = torch.optim.SGD([learner.word], learning_rate, momentum=0.9)
        return build_step_function(
            Training(learner, RepeatedBatches([NUM_PREVIOUS_STYLES]), optimizer, 10**6), cfg
        )
    style_vector, previous_styles = learner.word, learner.finished[:NUM_PREVIOUS_STYLES]
    class_embeddings = learner.plain
    del learner
    torch.manual_seed(0)
    tower = build_text_tower(cfg.MODEL.CLIP).requires_grad_(False).to(device)
    tokens = reference.tokenize_styles(class_names).to(device)
    return _build_sgd_step(
        [style_vector],
        learning_rate,
        lambda: sum(
            reference.compute_style_losses(
                tower, tokens, style_vector, previous_styles, class_embeddings
            )
        ),
    )


def build_applenet_workload(optimized, overrides):
    """Take one step. Both implementations encode the four images, as with CLASSIFIER.VIEWS=0."""
    class_names = _parse_class_names(PATTERN_NET_BASE_CLASSES)
    cfg = load_config("applenet/base", [*RANDOM_WEIGHTS, "DATA.CLASSES", class_names, *overrides])
    torch.manual_seed(0)
    model, device = build_model(cfg), cfg.MODEL.DEVICE
    images, labels = torch.randint(256, (4, 3, 224, 224), dtype=torch.uint8), [0, 5, 10, 15]
    if optimized:
        batch = [
            {"image": image, "label": label} for image, label in zip(images, labels, strict=True)
        ]
        optimizer = build_optimizer(cfg, model, ())
        return build_step_function(Training(model, RepeatedBatches([batch]), optimizer, 10**6), cfg)
    towers = build_image_tower(cfg.MODEL.CLIP, False), build_text_tower(cfg.MODEL.CLIP)
    network = reference.APPLeNet(*towers, class_names, model).to(device)
    del model
    mean, std = (
        torch.tensor(values)[:, None, None]
        for values in (open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    )
    inputs = (images / 255 - mean) / std, torch.tensor(labels)
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    return _build_sgd_step(
        trainable, cfg.SOLVER.BASE_LR, lambda: network(*(x.to(device) for x in inputs))
    )
