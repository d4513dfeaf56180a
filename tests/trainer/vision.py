"""Makes tiny vision-language models with their families' real chat templates, and pictures to show them."""

import functools
import io
import json
import string

import numpy as np
import PIL.Image
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models

from rljob_trainer.base.image_files import as_image
from tools import tiny
from tools.programs import CHAT_TEMPLATES, program

FAMILIES = ("qwen3_5", "gemma3", "idefics3")
_LINES = ["\n" * count for count in range(1, 5)]
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
_SQUARE = _TOWER | {"image_size": 32, "patch_size": 8}
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_SPECIAL = {
    "qwen3_5": {
        "eos": "<|im_end|>",
        "image": "<|image_pad|>",
        "video": "<|video_pad|>",
        "vision_start": "<|vision_start|>",
        "vision_end": "<|vision_end|>",
        "start": "<|im_start|>",
    },
    "gemma3": {
        "eos": "<end_of_turn>",
        "image": "<image_soft_token>",
        "boi": "<start_of_image>",
        "eoi": "<end_of_image>",
        "start": "<start_of_turn>",
    },
    "idefics3": {
        "eos": "<end_of_utterance>",
        "image": "<image>",
        "around": "<fake_token_around_image>",
        "whole": "<global-img>",
        "start": "<|im_start|>",
    }
    | {f"tile{at}": tile for at, tile in enumerate(_TILES)},
}
_TEMPLATES = {"qwen3_5": "qwen3_5_nothink", "gemma3": "gemma3", "idefics3": "smolvlm"}


def _tokenizer(family):
    """Returns a tokenizer with a token for each character, which joins line breaks as real ones do."""
    program("openenv-python")  # The chat templates are installed with this program.
    words = ["<pad>", "<bos>", "<unk>", *string.ascii_letters, *string.digits, *string.punctuation, " ", *_LINES]
    merges = [("\n", "\n"), ("\n\n", "\n\n"), ("\n\n", "\n")]
    core = Tokenizer(models.BPE({word: at for at, word in enumerate(words)}, merges, unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    special = _SPECIAL[family]
    core.add_special_tokens(["<pad>", "<bos>", *special.values()])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<bos>",
        pad_token="<pad>",
        eos_token=special["eos"],
        extra_special_tokens={f"{name}_token": special[name] for name in special.keys() & {"image", "boi", "eoi"}},
        chat_template=(CHAT_TEMPLATES / f"{_TEMPLATES[family]}.jinja").read_text(),
    )


def make_model(folder, family, **changes):
    tokenizer = _tokenizer(family)
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in _SPECIAL[family].items()}
    text = {"vocab_size": len(tokenizer), "initializer_range": 0.05, "pad_token_id": 0, "bos_token_id": 1}
    text |= {"eos_token_id": ids["eos"], **changes}
    if family == "qwen3_5":
        tower = tiny.TOWERS[family] | {"patch_size": 4, "num_position_embeddings": 16, "hidden_size": 64}
        own = {f"{name}_token_id": ids[name] for name in ("image", "video", "vision_start", "vision_end")}
        size = {"shortest_edge": 256, "longest_edge": 8192}
        processor = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=4)
        text = tiny.SHAPES[family] | text
    elif family == "gemma3":
        tower = _SQUARE
        own = {f"{name}_token_index": ids[name] for name in ("image", "boi", "eoi")} | {"mm_tokens_per_image": 16}
        processor = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
        text = tiny.SHAPES["gemma3_text"] | {"sliding_window": 12} | text
    else:
        tower = _SQUARE
        own = {"image_token_id": ids["image"], "scale_factor": 2, "pad_token_id": 0}
        sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
        processor = transformers.Idefics3ImageProcessorPil(**sizes)
        text = tiny.SHAPES["llama"] | {"model_type": "llama", "tie_word_embeddings": False} | text
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=tower, **own)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # A state that fades fast would forget the image.
            torch.nn.init.constant_(parameter, -3.0)
        elif name.endswith("mm_input_projection_weight"):  # This weight starts at 0, which would hide the image.
            torch.nn.init.normal_(parameter, std=0.2)
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    if family == "gemma3":  # The published checkpoints have these names, and vLLM knows no others.
        weights = load_file(folder / "model.safetensors")
        named = {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in weights.items()}
        save_file(named, folder / "model.safetensors", {"format": "pt"})
    lengths = {"gemma3": {"image_seq_length": 16}, "idefics3": {"image_seq_len": 4}}
    (folder / "processor_config.json").write_text(json.dumps(lengths.get(family, {})))
    return folder


def picture(seed, width=40, height=24):
    """Returns a picture of random blocks of colour."""
    blocks = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)
    return PIL.Image.fromarray(blocks).resize((width, height), PIL.Image.Resampling.NEAREST)


def file_of(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@functools.cache
def image(seed, width=40, height=24):
    return as_image(file_of(picture(seed, width, height)))


def plain_inputs(folder, messages):
    """Returns a model's inputs as transformers' own processor makes them. A message's parts may be pictures."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    family = transformers.AutoConfig.from_pretrained(folder).model_type
    lengths = json.loads((folder / "processor_config.json").read_text())
    name = {"qwen3_5": "Qwen2VL", "gemma3": "Gemma3", "idefics3": "Idefics3"}[family]
    of_images = getattr(transformers, f"{name}ImageProcessorPil").from_pretrained(folder)
    pictures = [part["image"] for message in messages for part in message["content"] if part["type"] == "image"]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    options = {"add_special_tokens": False, "return_tensors": "pt"}
    if family != "qwen3_5":
        processor = getattr(transformers, f"{name}Processor")(of_images, tokenizer, **lengths)
        return dict(processor(images=[pictures] if pictures else None, text=[text], **options))
    # Qwen's whole processor needs torchvision.
    inputs = dict(of_images(pictures, return_tensors="pt")) if pictures else {}
    first, *rest = text.split("<|image_pad|>")
    runs = ["<|image_pad|>" * (int(grid.prod()) // 4) for grid in inputs.get("image_grid_thw", ())]
    ids = tokenizer(first + "".join(run + after for run, after in zip(runs, rest, strict=True)), **options).input_ids
    return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == tokenizer.image_token_id).long()}
