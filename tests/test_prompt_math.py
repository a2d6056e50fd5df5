import open_clip
import pytest
import torch
from detectron2.modeling import build_model
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from benchmarks import reference_prompts as reference
from clipgap import load_config
from clipgap.backbones.image_encoders import ClipViT, build_image_encoder
from clipgap.classification.modeling.applenet import APPLeNet
from clipgap.classification.modeling.prompted import CoCoOp, CoOp, ZeroShotClip
from clipgap.classification.modeling.promptstyler import (
    HeadTrainer,
    StyleHead,
    compute_arcface_loss,
)
from clipgap.clip import prompts
from clipgap.clip.prompts import Prompts, create_learned_tokens, tokenize
from clipgap.clip.text import TextEncoder, build_text_encoder
from clipgap.clip.towers import VITS, build_image_tower, build_text_tower
from clipgap.engine.trainer import Trainer
from clipgap.errors import UserError
from clipgap.precision import autocast
from clipgap.styles.learner import StyleLearner, build_style_prompt
from clipgap.styles.stage import StyleStage
from tests.classification_data import VIT, build_few_shot_config, build_styler_config
from tests.helpers import compute_relative_error, load_open_clip_model

CLASS_NAMES = ["dog", "oil well", "oil gas field", "t-shirt", "vélo"]


@pytest.fixture(scope="module")
def clip_cfg():
    return build_styler_config("unused", *VIT, "MODEL.CLIP.CUSTOM.TEXT_LAYERS", 3).MODEL.CLIP


@pytest.fixture(scope="module")
def text_tower(clip_cfg):
    torch.manual_seed(0)
    return build_text_tower(clip_cfg)


def generate_images_and_inputs(count, size=64):
    images = torch.randint(256, (count, 3, size, size), dtype=torch.uint8)
    mean, std = (
        torch.tensor(values)[:, None, None]
        for values in (open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    )
    inputs = [{"image": image, "label": index} for index, image in enumerate(images)]
    return (images / 255 - mean) / std, inputs


@given(
    st.lists(
        st.lists(st.sampled_from(CLASS_NAMES), max_size=6).map(" ".join), min_size=1, max_size=12
    ),
    st.sampled_from([77, 512]),
)
def test_text_encoder_matches_open_clip(text_tower, texts, max_nodes):
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(prompts, "MAX_NODES", max_nodes)
        expected = F.normalize(text_tower(open_clip.tokenize(texts)), dim=1)
        assert compute_relative_error(TextEncoder(text_tower).embed(texts), expected) < 1e-5


def test_prompt_accepts_75_tokens_and_raises_on_76(text_tower):
    text = " ".join(["dog"] * 75)
    expected = F.normalize(text_tower(open_clip.tokenize([text])), dim=1)
    assert compute_relative_error(TextEncoder(text_tower).embed([text]), expected) < 1e-5
    with pytest.raises(UserError, match=r"'dog dog.*has 76 tokens, but CLIP's limit is 75"):
        Prompts([create_learned_tokens(1) + tokenize(text)])


def test_prompts_encode_shared_prefix_once():
    (tree,) = Prompts(
        [build_style_prompt("a {style} style of a {}", name) for name in ("", "dog", "cat")]
    )
    assert len(tree.tokens) == 7 + 2 + 2


def test_build_style_prompt_treats_placeholders_in_class_name_as_literal_text():
    assert min(build_style_prompt("a {style} style of a {}", "{style} {}")[2:]) >= 0


def test_learned_token_gradients_match_reference(clip_cfg, device):
    tower = build_text_tower(clip_cfg).to(device)
    contexts = (0.02 * torch.randn(3, 4, 64, device=device)).requires_grad_()
    tokens = reference.tokenize_contexts(CLASS_NAMES, 4).to(device)
    grad_output = torch.randn(3, 5, 32, device=device)
    expected = torch.stack([reference.encode_text(tower, tokens, context) for context in contexts])
    packed_prompts = Prompts(
        [create_learned_tokens(4) + tokenize(f"{name}.") for name in CLASS_NAMES]
    ).to(device)
    encoder = TextEncoder(tower)
    actual = encoder(packed_prompts, contexts)
    gradients = [
        torch.autograd.grad((x * grad_output).sum(), contexts)[0] for x in (actual, expected)
    ]
    assert compute_relative_error(actual, expected) < 1e-5
    assert compute_relative_error(*gradients) < 1e-4
    assert not any(parameter.requires_grad for parameter in encoder.parameters())
    with autocast("fp16" if device == "cuda" else "bf16", torch.device(device)):
        assert 0 < compute_relative_error(encoder(packed_prompts, contexts), expected) < 0.03


def test_load_state_dict_invalidates_cached_low_precision_weights(clip_cfg):
    encoder, source_encoder = build_text_encoder(clip_cfg), build_text_encoder(clip_cfg)
    packed_prompts = Prompts([tokenize("a dog")])
    with autocast("bf16", torch.device("cpu")):
        encoder(packed_prompts)
        encoder.load_state_dict(source_encoder.state_dict())
        assert torch.equal(encoder(packed_prompts), source_encoder(packed_prompts))


def test_vit_matches_open_clip(clip_cfg, device):
    tower = build_image_tower(clip_cfg, False).to(device)
    images = torch.randn(3, 3, 64, 64).to(device)
    assert compute_relative_error(ClipViT(tower, 0)(images)["embedding"], tower(images)) < 1e-5


@pytest.mark.parametrize("name", VITS)
def test_vit_parameter_shapes_and_head_counts_match_open_clip(name):
    clip_cfg = load_config("promptstyler/pacs", ["MODEL.CLIP.NAME", name]).MODEL.CLIP
    with torch.device("meta"):
        towers = build_image_tower(clip_cfg, False), build_text_tower(clip_cfg, False)
        reference_model = open_clip.CLIP(**open_clip.get_model_config(name))
    assert [x.shape for x in towers[0].parameters()] == [
        x.shape for x in reference_model.visual.parameters()
    ]
    for actual_tower, expected_tower in zip(
        towers, (reference_model.visual, reference_model), strict=True
    ):
        block_lists = actual_tower.transformer.resblocks, expected_tower.transformer.resblocks
        assert len({(len(blocks), blocks[0].attn.num_heads) for blocks in block_lists}) == 1


def test_style_stage_matches_sequential_reference_optimization(tmp_path):
    cfg = build_styler_config(tmp_path, "PROMPTSTYLER.BASE_LR", 0.02)
    torch.manual_seed(0)
    tower = build_text_tower(cfg.MODEL.CLIP).requires_grad_(False)
    torch.manual_seed(0)
    training = StyleStage(cfg, CLASS_NAMES).build()
    tokens = reference.tokenize_styles(CLASS_NAMES)
    class_features = reference.encode_text(tower, open_clip.tokenize(CLASS_NAMES))
    initial_styles, styles, previous_features = training.model.styles.clone(), [], []
    for initial_style in initial_styles:
        style = initial_style.clone().requires_grad_()
        optimizer = torch.optim.SGD([style], 0.02, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            sum(
                reference.compute_style_losses(
                    tower, tokens, style, previous_features, class_features
                )
            ).backward()
            optimizer.step()
        styles.append(style.detach())
        previous_features.append(
            reference.encode_text(tower, tokens[:1], styles[-1][None], first=2)[0]
        )

    trainer = Trainer(training, "fp32", 0)
    trainer.register_hooks(training.hooks)
    trainer.train(0, training.steps)
    assert (
        compute_relative_error(
            training.model.styles - initial_styles, torch.stack(styles) - initial_styles
        )
        < 1e-3
    )
    expected = torch.stack(
        [
            reference.encode_text(tower, tokens[1:], style_vector[None], first=2)
            for style_vector in styles
        ]
    )
    assert compute_relative_error(training.model.compute_features(), expected) < 1e-4


def test_style_learner_cycles_through_templates(text_tower):
    templates = ["a {style} {}", "the {} in {style} style"]
    learner = StyleLearner(
        text=TextEncoder(text_tower), classes=CLASS_NAMES, templates=templates, count=3
    )
    tokens = open_clip.tokenize([f"a X {name}" for name in CLASS_NAMES])
    expected = reference.encode_text(text_tower, tokens, learner.styles[2:], first=2)
    assert compute_relative_error(learner.compute_features()[2], expected) < 1e-5
    expected_second_style = reference.encode_text(
        text_tower, open_clip.tokenize("the dog in X style"), learner.styles[1:2], 4
    )
    assert compute_relative_error(learner.compute_features()[1, :1], expected_second_style) < 1e-5


@pytest.mark.parametrize("arcface", [True, False])
def test_head_trainer_loss_and_gradient_match_reference(arcface, device):
    model = HeadTrainer(StyleHead(5, 16, arcface), 5.0, 0.5).to(device)
    features = F.normalize(torch.randn(3, 5, 16, device=device), dim=2)
    model.initialize(features)
    weight, labels = model.head.weight, torch.arange(5, device=device).repeat(3)
    weight.data *= 2
    flat_features = features.flatten(0, 1)
    expected = F.cross_entropy(flat_features @ weight.T, labels)
    if arcface:
        expected = reference.compute_arcface_loss(flat_features, weight, labels, 5.0, 0.5)
    actual = model(torch.arange(15))["loss_cls"]
    gradients = [torch.autograd.grad(loss, weight)[0] for loss in (actual, expected)]
    assert compute_relative_error(actual, expected) < 1e-5
    assert compute_relative_error(*gradients) < 1e-4


def test_arcface_gradient_is_finite_at_cosines_of_plus_and_minus_one():
    cosines = torch.tensor([[1.0, 0.2], [0.1, -1.0]], requires_grad=True)
    compute_arcface_loss(cosines, torch.arange(2), 5, 0.5).backward()
    assert cosines.grad.isfinite().all()


def build_model_and_towers(model_class, clip_cfg, **options):
    image_tower, text_tower = build_image_tower(clip_cfg, False), build_text_tower(clip_cfg)
    model = model_class(
        backbone=ClipViT(image_tower, 0),
        text=TextEncoder(text_tower),
        classes=CLASS_NAMES,
        **options,
    )
    return model, image_tower, text_tower


@torch.no_grad()
def test_zero_shot_clip_averages_template_embeddings(clip_cfg):
    templates = ["a {}", "the {} here"]
    model, image_tower, text_tower = build_model_and_towers(
        ZeroShotClip, clip_cfg, templates=templates
    )
    images, inputs = generate_images_and_inputs(2)
    template_embeddings = [
        reference.encode_text(
            text_tower, open_clip.tokenize([template.format(name) for name in CLASS_NAMES])
        )
        for template in templates
    ]
    expected = (
        100
        * F.normalize(image_tower(images), dim=1)
        @ F.normalize(sum(template_embeddings), dim=1).T
    )
    actual = torch.stack([output["probabilities"] for output in model.eval()(inputs)])
    assert compute_relative_error(actual, expected.softmax(dim=1)) < 1e-4


@pytest.mark.parametrize(
    ("position", "template"),
    [("end", "a photo of a {}."), ("middle", "a photo {} of a."), ("front", "{} a photo of a.")],
)
@torch.no_grad()
def test_coop_inserts_class_name_at_class_position(clip_cfg, position, template):
    model, _, text_tower = build_model_and_towers(CoOp, clip_cfg, length=4, class_position=position)
    model.context.copy_(text_tower.token_embedding.weight[tokenize("a photo of a")])
    expected = reference.encode_text(
        text_tower, open_clip.tokenize([template.format(name) for name in CLASS_NAMES])
    )
    assert compute_relative_error(model.embed_classes()[0], expected) < 1e-5


@pytest.mark.parametrize("length", [2, 4, 7])
def test_load_pretrained_initializes_context_suffix_from_prompt_tokens(length):
    cfg = build_few_shot_config("unused", "CONTEXT.LENGTH", length, "DATA.CLASSES", CLASS_NAMES)
    model = build_model(cfg)
    model.load_pretrained(cfg)
    assert torch.equal(model.context[-4:], model.text.words[tokenize("a photo of a")][-length:])


def test_cocoop_loss_matches_reference(clip_cfg):
    model, image_tower, text_tower = build_model_and_towers(CoCoOp, clip_cfg, length=4)
    images, inputs = generate_images_and_inputs(3)
    embeddings = F.normalize(image_tower(images), dim=1)
    first_layer, _, last_layer = model.shift
    contexts = model.context + last_layer(first_layer(embeddings).relu())[:, None]
    logits = reference.compute_conditional_logits(
        text_tower, reference.tokenize_contexts(CLASS_NAMES, 4), embeddings, contexts
    )
    expected = F.cross_entropy(logits, torch.arange(3))
    assert compute_relative_error(model(inputs)["loss_cls"], expected) < 1e-4


@pytest.fixture
def applenet_pair(clip_cfg):
    model, image_tower, text_tower = build_model_and_towers(APPLeNet, clip_cfg, length=4)
    for projector in model.projectors:
        torch.nn.init.normal_(projector[-1].weight, std=0.01)
    return model, reference.APPLeNet(image_tower, text_tower, CLASS_NAMES, model)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_applenet_loss_and_gradients_match_reference(applenet_pair, batch_size, device):
    optimized, reference_model = (model.to(device) for model in applenet_pair)
    images, inputs = generate_images_and_inputs(batch_size)
    losses = (
        sum(optimized(inputs).values()),
        reference_model(images.to(device), torch.arange(batch_size).to(device)),
    )
    gradients = [
        torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
        for loss, model in zip(losses, (optimized, reference_model), strict=True)
    ]
    assert compute_relative_error(*losses) < 1e-4
    assert max(compute_relative_error(*pair) for pair in zip(*gradients, strict=True)) < 1e-3


@torch.no_grad()
def test_applenet_prediction_is_independent_of_other_images_in_batch(applenet_pair):
    model, (_, inputs) = applenet_pair[0], generate_images_and_inputs(5)
    model(inputs[:2]), model(inputs[2:])
    features = model.eval().encode(inputs)
    assert compute_relative_error(model.style.mean, features[:, :32].mean(dim=0)) < 1e-5
    batched = [output["probabilities"] for output in model(inputs)]
    unbatched = [model([sample])[0]["probabilities"] for sample in inputs]
    assert compute_relative_error(torch.stack(unbatched), torch.stack(batched)) < 1e-4
    assert torch.pdist(model.compute_contexts(features)[0] - model.context).min() > 0


@pytest.mark.slow
@torch.no_grad()
def test_pretrained_vit_embeddings_match_open_clip():
    reference_model = load_open_clip_model("ViT-B-16-quickgelu")
    cfg, images = load_config("applenet/ucmerced"), torch.randn(2, 3, 224, 224)
    encoder = build_image_encoder(cfg, pretrained=True).eval()
    assert (
        compute_relative_error(encoder(images)["embedding"], reference_model.encode_image(images))
        < 1e-4
    )
    texts = [f"a photo of a {name}." for name in CLASS_NAMES]
    expected = reference_model.encode_text(open_clip.tokenize(texts), normalize=True)
    assert compute_relative_error(build_text_encoder(cfg.MODEL.CLIP).embed(texts), expected) < 1e-5
