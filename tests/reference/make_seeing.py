"""Writes what transformers makes of pictures. Needs torch, Pillow and transformers, and nothing of CISM's.

Given the names of models, it writes only theirs.
"""

import sys
import tempfile
import zlib
from pathlib import Path

import torch
import transformers as hf
from safetensors import safe_open

from tests.reference.make import write
from tests.tiny import seeing

SCORED = 12  # of a prompt's last tokens
# Some processors insist on one for video, which would need torchvision.
hf.ProcessorMixin.check_argument_for_proper_class = lambda *_: None


def tiny_processor(name, folder, config):
    model = seeing.MODELS[name]
    template = {"chat_template": (folder / "chat_template.jinja").read_text()}
    named = {field.rpartition("_")[0]: token for field, token in model.tokens.items()}
    named |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<s>")
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(
        folder, pad_token="<s>", extra_special_tokens=named
    )
    match config.model_type:
        case "idefics3" | "smolvlm":
            images = hf.Idefics3ImageProcessorPil(**model.processor)
            return hf.Idefics3Processor(images, tokenizer, image_seq_len=16, **template)
        case "gemma3":
            images = hf.Gemma3ImageProcessorPil(**model.processor)
            return hf.Gemma3Processor(images, tokenizer, image_seq_length=49, **template)
        case "gemma4":
            images = hf.Gemma4ImageProcessorPil(**model.processor)
            return hf.Gemma4Processor(hf.Gemma4AudioFeatureExtractor(), images, tokenizer, None, **template)
    images = hf.Qwen2VLImageProcessorPil(**model.processor)
    return hf.Qwen3VLProcessor(images, tokenizer, None, **template)


def saved_shapes(config, folder):
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    with safe_open(folder / "model.safetensors", "np") as file:
        return {name: file.get_slice(name).get_shape() for name in sorted(file.keys())}


def values(source, processor, chats):
    model, report = hf.AutoModelForImageTextToText.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    if report["missing_keys"] or report["unexpected_keys"]:
        raise SystemExit(f"{source} does not load cleanly: {report}")
    found = {}
    for name, chat in chats.items():
        inputs = processor.apply_chat_template(
            chat(), add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        ids = inputs["input_ids"][0].tolist()
        rows = model(**inputs, use_cache=False).logits[0].double().log_softmax(-1)
        scores = [rows[at - 1, ids[at]].item() for at in range(len(ids) - SCORED, len(ids))]
        top = rows[-1, : len(processor.tokenizer) - 1].topk(3)  # a processor may add a token of its own
        found[name] = {
            "length": len(ids),
            "crc": zlib.crc32(repr(ids).encode()),
            "prompt": [round(score, 5) for score in scores],
            "next": [
                [token, round(score, 5)]
                for token, score in zip(top.indices.tolist(), top.values.tolist(), strict=True)
            ],
        }
    return found


@torch.no_grad()
def main(names):
    for name in names or [*seeing.MODELS, *seeing.REAL_MODELS]:
        if source := seeing.REAL_MODELS.get(name):
            processor = hf.AutoProcessor.from_pretrained(source, backend="pil")
            write("seeing", {name: {"chats": values(source, processor, seeing.REAL_CHATS)}})
            continue
        with tempfile.TemporaryDirectory() as root:
            folder = Path(root, name)
            seeing.write_text_files(name, folder)
            config = hf.AutoConfig.from_pretrained(folder)
            shapes = saved_shapes(config, Path(root, "saved"))
            seeing.build(name, folder, shapes)
            chats = values(folder, tiny_processor(name, folder, config), seeing.TINY_CHATS)
            write("seeing", {name: {"shapes": shapes, "chats": chats}})


if __name__ == "__main__":
    main(sys.argv[1:])
