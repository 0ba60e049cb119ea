"""Images on the token tree, against each family's own forward pass, and from an environment to the report."""

import asyncio
import json
from dataclasses import replace

import pytest
import torch
import transformers
from PIL import Image

import drillyard
from drillyard.core.background import wait_for
from drillyard.core.errors import InputError, RunError
from drillyard.core.images import digests_in, file_of, mark
from drillyard.core.tokenset import FIRST_IMAGE_TOKEN
from drillyard.engine.chat.messages import assistant
from drillyard.engine.model.passes import joined_logprobs, plain_logprobs
from drillyard.engine.model.sample import Sample
from drillyard.engine.model.vision import Vision
from drillyard.engine.samplers.base import Request, Sampling
from drillyard.engine.samplers.local import LocalSampler
from drillyard.interop.openai.messages import with_images
from drillyard.interop.openenv.client.observations import ObservationReader, tool_text
from drillyard.interop.sources import class_of
from drillyard.pipeline.export.folder import export_run
from drillyard.runs.folder import RunFolder
from tests.cli.kit import ROOT
from tests.cli.kit import drillyard as run_command
from tests.engine.chat.kit import source, tokenizer_for
from tests.engine.samplers.test_local import gap
from tests.interop.openenv.kit import calling, play, serve
from tests.interop.trl.kit import load_rows
from tests.tiny import FAMILIES, load, relative, take_gradient

BINS = f"{ROOT}/examples/bins.py:Bins"
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"image_size": 32, "patch_size": 8, "initializer_range": 0.3}
RED, BLUE = (Image.new("RGB", (20, 20), colour) for colour in ("red", "blue"))
GRPO = {"steps": 2, "tasks_per_step": 2, "group_size": 4, "max_turn_tokens": 30}


def saved(folder, family="idefics3"):
    tokenizer = tokenizer_for(source("smollm2"))
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    if family == "llava":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
        options = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
        processor = transformers.LlavaProcessor(images, tokenizer, **options)
    else:
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4)
    text = FAMILIES["llama"] | {"vocab_size": len(tokenizer), "model_type": "llama"}
    ids = {"image_token_id": tokenizer.convert_tokens_to_ids("<image>"), "pad_token_id": 0}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=TOWER, **ids)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("family", ["idefics3", "llava"])
def test_the_tree_gives_the_models_own_logprobs_and_gradients_and_sees_each_image_once(tmp_path, family):
    model, digests = load(saved(tmp_path, family)), digests_in(mark(RED) + mark(BLUE) + mark(BLUE.resize((50, 40))))
    vision, seen, look = Vision(model, str(tmp_path)), [], model.module.model.get_image_features
    rows = [(1, 2, *vision.tokens(file_of(digest)), 3, 4, 5) for digest in digests]
    samples = [Sample(tokens=row, targets=(len(row) - 2, len(row) - 1)) for row in rows]
    own = []
    for row, digest in zip(rows, digests, strict=True):
        ids = torch.tensor([[model.module.config.image_token_id if t >= FIRST_IMAGE_TOKEN else t for t in row]])
        pixels = {key: value for key, value in vision.inputs(digest).items() if "pixel" in key}
        own.append(model.module(input_ids=ids, **pixels).logits[0, -3:-1].log_softmax(-1)[[0, 1], [4, 5]])
    (own := torch.cat(own)).sum().backward()
    wanted = take_gradient(model)
    model.module.model.get_image_features = lambda **pixels: seen.append(1) or look(**pixels)
    for way in (joined_logprobs, plain_logprobs):
        (found := way(model, samples, 1.0)).sum().backward()
        assert torch.allclose(found, own, atol=1e-4) and relative(take_gradient(model), wanted) < 1e-3
    assert model.backend.backward and len(seen) == 3 and not torch.allclose(own[:2], own[2:4], atol=1e-4)
    stray = replace(samples[0], tokens=(model.module.config.image_token_id, *rows[0][1:]))
    assert joined_logprobs(model, [stray], 1.0).isfinite().all()


def saved_for_the_plain_path(folder, family):
    tokenizer = tokenizer_for(source("smollm2"))
    names = {"boi_token": "<open>", "image_token": "<image>", "eoi_token": "<close>"}
    tokenizer.add_tokens(list(names.values()), special_tokens=True)
    first, inside, last = tokenizer.convert_tokens_to_ids(list(names.values()))
    text = FAMILIES["llama"] | {"vocab_size": len(tokenizer), "head_dim": 8, "pad_token_id": 0}
    if family == "gemma3":
        tokenizer.save_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=names)
        images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
        processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=4)
        tower, ids = TOWER, {"image_token_index": inside, "mm_tokens_per_image": 4}
    else:
        processor = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=256, max_pixels=1024)
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
        tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
        tower |= {"patch_size": 4, "window_size": 16, "deepstack_visual_indexes": [0], "initializer_range": 0.3}
        ids = {"image_token_id": inside, "vision_start_token_id": first, "vision_end_token_id": last}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=tower, **ids)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    if family == "gemma3":  # It starts at zero, which would hide the image.
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    for part in (model, processor, tokenizer):
        part.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl", "qwen3_vl"])
def test_a_family_whose_images_are_more_than_embeddings_says_so_and_keeps_its_own_forward_pass(tmp_path, family):
    model = load(saved_for_the_plain_path(tmp_path, family))
    vision, digests = Vision(model, str(tmp_path)), digests_in(mark(RED) + mark(BLUE) + mark(BLUE.resize((50, 20))))
    placeholder, own = model.module.config.image_token_id, []
    with pytest.warns(UserWarning, match="plain path"):
        rows = [(1, 2, *vision.tokens(file_of(digest)), 3, 4, 5) for digest in digests]
    for row, digest in zip(rows, digests, strict=True):
        ids = torch.tensor([[placeholder if token >= FIRST_IMAGE_TOKEN else token for token in row]])
        pixels = {key: value for key, value in vision.inputs(digest).items() if "pixel" in key or "grid" in key}
        kinds = {"token_type_ids" if family == "gemma3" else "mm_token_type_ids": (ids == placeholder).long()}
        own.append(model.module(input_ids=ids, **pixels, **kinds).logits[0, -3:-1].log_softmax(-1)[[0, 1], [4, 5]])
    (own := torch.cat(own)).sum().backward()
    wanted = take_gradient(model)
    (
        found := plain_logprobs(model, [Sample(tokens=r, targets=(len(r) - 2, len(r) - 1)) for r in rows], 1.0)
    ).sum().backward()
    assert torch.allclose(found, own, atol=1e-4) and relative(take_gradient(model), wanted) < 1e-3
    assert not torch.allclose(own[:2], own[2:4], atol=1e-4)

    async def reply(row):
        said = await sampler.sample(
            Request(tokens=row, max_tokens=6, stop_ids=frozenset(), seed=0, sampling=Sampling())
        )
        return Sample(tokens=(*row, *said.tokens), targets=tuple(range(len(row), len(row) + 6))), said.logprobs

    async def replies(*prompts):
        return await asyncio.gather(*map(reply, prompts))

    sampler = LocalSampler(model)
    for prompts in ([*rows, (placeholder, *rows[0], *rows[2]), (1, 2)], [(1, 2, 3)]):
        assert gap(model, wait_for(replies(*prompts))) < 1e-4


@pytest.mark.filterwarnings("ignore:.*plain path")
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
def test_a_run_trains_on_images_keeps_each_once_and_exports_a_model_that_sees(tmp_path, family):
    settings = {
        "model": (saved if family == "idefics3" else saved_for_the_plain_path)(tmp_path / "model", family),
        "env": BINS,
        "warmup": {"steps": 0},
        "grpo": GRPO,
        "eval": {"episodes": 2},
        "check": False,
    }
    run = RunFolder(drillyard.train(out=tmp_path / "run", **settings).folder)
    assert all(row["logprob_gap"] < 1e-4 and row["errors"] == 0 for row in run.metrics())
    assert len(list(run.images.iterdir())) == 6 == run.report_file.read_text().count("data:image/jpeg")
    export_run(run, tmp_path / "out", merge=True, dtype=None, best=False)
    assert drillyard.evaluate(BINS, tmp_path / "out", episodes=1)["results"][0]["errors"] == 0


def test_warm_up_and_dpo_learn_from_images_in_a_run_that_resumes(tmp_path):
    class Taught(class_of(BINS)):
        def oracle(self):
            yield "put", {"bin": self.bin}

    sides = [(RED, "red", "blue"), (BLUE, "blue", "red")]
    asked = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Colour?"}]}]
    pairs = [
        {"prompt": asked, "images": [image], "chosen": [assistant(a)], "rejected": [assistant(b)]}
        for image, a, b in sides
    ]
    recipe = {"model": saved(tmp_path / "model"), "env": Taught, "grpo": {"steps": 0}, "eval": {"episodes": 0}}
    recipe |= {"warmup": {"steps": 3, "episodes_per_step": 2, "learning_rate": 0.01}, "check": False}
    recipe |= {"dpo": {"steps": 12, "data": pairs, "pairs_per_step": 2, "learning_rate": 0.01}}
    straight = RunFolder(drillyard.train(recipe, out=tmp_path / "a").folder).metrics()
    assert (
        straight[2]["loss"] < straight[0]["loss"] and straight[-1]["accuracy"] == 1
    )  # Only the image tells them apart.
    with pytest.raises(RunError):
        drillyard.train(recipe, out=tmp_path / "b", callbacks=[lambda event: 1 / (event.get("step") != 2)])
    resumed = RunFolder(drillyard.train(recipe, out=tmp_path / "b").folder).metrics()
    assert [row["loss"] for row in resumed] == [row["loss"] for row in straight]


def test_check_and_play_take_images():
    assert run_command("check", BINS).returncode == 0
    shown = run_command("play", BINS, "--seed", 0, stdin="put A\n").stdout
    assert "<image:" in shown and "reward: " in shown


def test_a_model_that_reads_only_text_stops_before_training(tiny, tmp_path):
    with pytest.raises(InputError, match="reads only text"):
        drillyard.train(model=tiny(), env=BINS, warmup={"steps": 0}, grpo=GRPO, check=False, out=tmp_path)
    assert not RunFolder(tmp_path).metrics()


def test_images_cross_our_server_and_come_from_others():
    with serve(BINS) as host:
        assert play(host.url, calling("put", bin="A"))[0].opening == play(BINS, calling("put", bin="A"))[0].opening
        (url,) = host.http.post("/reset", json={"seed": 5}).json()["observation"]["images"].values()
    assert mark(url) in play(BINS, calling("put", bin="A"))[0].opening[0]["content"]
    reader = ObservationReader()
    block = {"type": "image", "mimeType": "image/png", "data": url.partition(",")[2]}
    assert reader.tell({"screen": block["data"]}) == tool_text(reader.visible({"content": [block]})) == mark(url)


def test_an_endpoint_gets_image_parts():
    sent = list(with_images([{"role": "user", "content": f"{mark(RED)}Hi"}, {"role": "tool", "content": mark(BLUE)}]))
    assert [message["role"] for message in sent] == ["user", "tool", "user"]
    assert [mark(message["content"][0]) for message in sent[::2]] == [mark(RED), mark(BLUE)]


def test_a_data_sets_images_join_the_prompt_and_a_broken_one_names_its_row(tmp_path):
    RED.save(tmp_path / "red.png")
    (tmp_path / "torn.png").write_bytes((tmp_path / "red.png").read_bytes()[:50])
    parts = [{"type": "text", "text": "Is"}, {"type": "image"}]
    rows = [
        {"prompt": "Is", "image": "red.png"},
        {"prompt": [{"role": "user", "content": parts}], "images": ["red.png"]},
    ]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    first, second = load_rows("train_dataset", str(file), need_prompt=True)
    assert first["prompt"] == f"{mark(RED)}Is" and second["prompt"][0]["content"][1]["text"] == mark(RED)
    file.write_text(file.read_text().replace('["red', '["torn'))
    with pytest.raises(InputError, match="line 2: an image cannot be read"):
        load_rows("train_dataset", str(file), need_prompt=True)
    with pytest.raises(InputError, match="the limit is 16,777,216"):
        load_rows("train_dataset", [{"prompt": "a", "image": Image.new("1", (5000, 5000))}], need_prompt=True)
