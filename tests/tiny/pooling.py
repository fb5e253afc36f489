"""Tiny seeded embedders and rerankers, as sentence-transformers and transformers lay them out."""

from dataclasses import dataclass, field

from tests import tiny
from tests.tiny import vocabulary, write_json
from tests.tiny.weights import encode_safetensors, make_tensors, seeded

_TOKENIZERS = {
    "wordpiece": (vocabulary.wordpiece, {"tokenizer_class": "BertTokenizer", "pad_token": "[PAD]"}),
    "unigram": (vocabulary.unigram, {"pad_token": "<pad>"}),
    "both ends": (
        lambda: vocabulary.framed(vocabulary.byte_level(), "<s> A </s>", "<s> A </s> B </s>"),
        {"pad_token": "</s>"},
    ),
    "end": (lambda: vocabulary.framed(vocabulary.byte_level(), "A </s>", "A B </s>"), {"pad_token": "</s>"}),
    "bare": (vocabulary.byte_level, {"pad_token": "</s>"}),
}
_SIZES = {
    "hidden_size": 42,
    "intermediate_size": 101,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "max_position_embeddings": 702,
}
_PROMPTS = {"query": "what is: ", "document": "it is: "}
_NORMALIZE = ("Normalize", None)


@dataclass(frozen=True)
class TinyPooler:
    config: dict
    tokenizer: str
    modules: tuple = ()  # after the Transformer: (kind, config)
    prompts: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)  # more of config_sentence_transformers.json
    transformer: dict = field(default_factory=dict)  # more of sentence_bert_config.json
    template: str = ""


def _pooling(*flags, **more):
    modes = {f"pooling_mode_{flag}": True for flag in flags}
    return "Pooling", {"word_embedding_dimension": 0, "pooling_mode_mean_tokens": False, **modes, **more}


def _dense(inputs, outputs, activation, bias):
    return "Dense", {
        "in_features": inputs,
        "out_features": outputs,
        "bias": bias,
        "activation_function": activation,
    }


def through_template(task, output, handed_on, form="flat", **variables):
    """The settings with which sentence-transformers puts each input through the chat template."""
    method = {"method": "forward", "method_output_name": output}
    return {
        "transformer_task": task,
        "modality_config": {"text": method, "message": method | {"format": form}},
        "module_output_name": handed_on,
        "processing_kwargs": {"chat_template": variables},
    }


def _reranker(config, name, **more):
    return config | {
        "architectures": [f"{name}ForSequenceClassification"],
        "id2label": {"0": "LABEL_0"},
        **more,
    }


_BERT = {"model_type": "bert", **_SIZES}
_XLM = {
    "model_type": "xlm-roberta",
    **_SIZES,
    "type_vocab_size": 1,
    "pad_token_id": 1,
    "layer_norm_eps": 1e-5,
}
_MODERN = {"model_type": "modernbert", **_SIZES, "local_attention": 74, "global_attn_every_n_layers": 2}
_MODERN |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
_QWEN = tiny.TINY_MODELS["qwen3"].config | {"head_dim": 24, "hidden_size": 42, "tie_word_embeddings": True}
_IDENTITY = "torch.nn.modules.linear.Identity"
_CROSS_ENCODER = {"model_type": "CrossEncoder"}
_QUESTION = """<|im_start|>system
Judge whether the Document meets the requirements based on the Query and the Instruct provided. \
Note that the answer can only be "yes" or "no".<|im_end|>
<|im_start|>user
<Instruct>: Given a web search query, retrieve relevant passages that answer the query
<Query>: {{ (messages | selectattr("role", "eq", "query") | first).content }}
<Document>: {{ (messages | selectattr("role", "eq", "document") | first).content }}<|im_end|>
<|im_start|>assistant
<think>

</think>


"""
_TURNS = (
    "{% for turn in messages %}<s>{{ turn.role }}: {{ turn.content[0].text | trim }}.{{ pad_token }}"
    "{% endfor %}{% if add_generation_prompt %}<s>so{% endif %}"
)
_YES, _NO = (vocabulary.byte_level()["model"]["vocab"][start] for start in "yn")  # each word's first token

MODELS = {
    "bert": TinyPooler(_BERT, "wordpiece", (_pooling("mean_tokens"), _NORMALIZE), _PROMPTS),
    "bert-bare": TinyPooler(_BERT | {"hidden_act": "gelu_new"}, "wordpiece"),
    "bert-stages": TinyPooler(
        _BERT,
        "wordpiece",
        (
            _pooling("max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", include_prompt=False),
            ("LayerNorm", {"dimension": 126}),
            _dense(126, 37, "torch.nn.modules.activation.Tanh", True),
        ),
        _PROMPTS,
    ),
    "xlm-roberta": TinyPooler(_XLM, "unigram", (_pooling("cls_token"), _NORMALIZE)),
    "nomic_bert": TinyPooler({"model_type": "nomic_bert", **_SIZES}, "wordpiece", (_pooling("mean_tokens"),)),
    "modernbert": TinyPooler(_MODERN, "both ends", (_pooling("mean_tokens"), _NORMALIZE)),
    "embeddinggemma": TinyPooler(
        tiny.TINY_MODELS["gemma3-sections"].config
        | {"use_bidirectional_attention": True, "sliding_window": 90},
        "both ends",
        (
            _pooling("mean_tokens"),
            _dense(72, 50, _IDENTITY, False),
            _dense(50, 33, _IDENTITY, False),
            _NORMALIZE,
        ),
        _PROMPTS,
    ),
    "qwen3-embedding": TinyPooler(_QWEN, "end", (_pooling("lasttoken"), _NORMALIZE), {"query": "what is: "}),
    "bert-reranker": TinyPooler(_reranker(_BERT, "Bert"), "wordpiece"),
    "xlm-roberta-reranker": TinyPooler(_reranker(_XLM, "XLMRoberta"), "unigram"),
    "modernbert-reranker": TinyPooler(
        _reranker(_MODERN, "ModernBert", classifier_pooling="mean", norm_bias=True, mlp_bias=True),
        "both ends",
    ),
    "qwen3-reranker": TinyPooler(
        _QWEN,
        "bare",
        (("LogitScore", {"true_token_id": _YES, "false_token_id": _NO}),),
        settings=_CROSS_ENCODER,
        transformer=through_template("text-generation", "logits", "causal_logits") | {"max_seq_length": 1000},
        template=_QUESTION,
    ),
    "qwen3-turns-reranker": TinyPooler(
        _QWEN,
        "bare",
        (("LogitScore", {"true_token_id": 300}),),
        {"judge": "is it so"},
        _CROSS_ENCODER | {"default_prompt_name": "judge"},
        through_template(
            "text-generation", "logits", "causal_logits", "structured", add_generation_prompt=True
        ),
        _TURNS,
    ),
    "bert-modules-reranker": TinyPooler(
        _BERT,
        "wordpiece",
        (
            _pooling("cls_token"),
            _dense(42, 19, "torch.nn.modules.activation.GELU", False),
            ("LayerNorm", {"dimension": 19}),
            ("Dense", _dense(19, 1, _IDENTITY, True)[1] | {"module_output_name": "scores"}),
        ),
        settings=_CROSS_ENCODER,
    ),
    "bert-cut": TinyPooler(
        _BERT, "wordpiece", (_pooling("mean_tokens"), _NORMALIZE), settings={"truncate_dim": 11}
    ),
    "qwen3-turns": TinyPooler(
        _QWEN,
        "end",
        (_pooling("lasttoken"), _NORMALIZE),
        {"query": "what is"},
        transformer=through_template(
            "feature-extraction", "last_hidden_state", "token_embeddings", "auto", add_generation_prompt=True
        ),
        template=_TURNS,
    ),
}
RERANKERS = [name for name in MODELS if name.endswith("reranker")]
EMBEDDERS = [name for name in MODELS if name not in RERANKERS]


def _with_biases(shapes, biased=lambda name: "embeddings" not in name or "Norm" in name):
    weights = {f"{name}.weight": shape for name, shape in shapes.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in shapes.items() if biased(name)}


def _layers(config, prefix, layer):
    return {f"{prefix}.{n}.{name}": layer[name] for n in range(config["num_hidden_layers"]) for name in layer}


def _bert_shapes(config, classifies):
    width, mlp, is_bert = config["hidden_size"], config["intermediate_size"], config["model_type"] == "bert"
    layer = dict.fromkeys((f"attention.self.{name}" for name in ("query", "key", "value")), (width, width))
    layer |= {"attention.output.dense": (width, width), "attention.output.LayerNorm": (width,)}
    layer |= {"intermediate.dense": (mlp, width), "output.dense": (width, mlp), "output.LayerNorm": (width,)}
    shapes = _layers(config, "encoder.layer", layer) | {
        "embeddings.word_embeddings": (config["vocab_size"], width),
        "embeddings.position_embeddings": (config["max_position_embeddings"], width),
        "embeddings.token_type_embeddings": (config.get("type_vocab_size", 2), width),
        "embeddings.LayerNorm": (width,),
    }
    if is_bert or not classifies:
        shapes["pooler.dense"] = (width, width)
    if classifies:
        shapes = {f"{'bert' if is_bert else 'roberta'}.{name}": shape for name, shape in shapes.items()}
        scores = (len(config.get("id2label", [0])), width)
        roberta_head = {"classifier.dense": (width, width), "classifier.out_proj": scores}
        shapes |= {"classifier": scores} if is_bert else roberta_head
    return _with_biases(shapes)


def _nomic_shapes(config, _):
    width, mlp = config["hidden_size"], config["intermediate_size"]
    layer = {"attn.Wqkv": (3 * width, width), "attn.out_proj": (width, width), "norm1": (width,)}
    layer |= {"mlp.fc11": (mlp, width), "mlp.fc12": (mlp, width), "mlp.fc2": (width, mlp), "norm2": (width,)}
    shapes = _layers(config, "encoder.layers", layer) | {
        "embeddings.word_embeddings": (config["vocab_size"], width),
        "embeddings.token_type_embeddings": (2, width),
        "emb_ln": (width,),
    }
    return _with_biases(shapes, lambda name: len(shapes[name]) == 1)


def _modernbert_shapes(config, classifies):
    width, mlp = config["hidden_size"], config["intermediate_size"]
    layer = {"attn_norm": (width,), "attn.Wqkv": (3 * width, width), "attn.Wo": (width, width)}
    layer |= {"mlp_norm": (width,), "mlp.Wi": (2 * mlp, width), "mlp.Wo": (width, mlp)}
    shapes = _layers(config, "layers", layer) | {"embeddings.norm": (width,), "final_norm": (width,)}
    shapes["embeddings.tok_embeddings"] = (config["vocab_size"], width)
    del shapes["layers.0.attn_norm"]
    if classifies:
        shapes = {f"model.{name}": shape for name, shape in shapes.items()}
        shapes |= {"head.dense": (width, width), "head.norm": (width,), "classifier": (1, width)}
    return _with_biases(
        shapes, lambda name: classifies and any(part in name for part in ("norm", "mlp", "class"))
    )


_SHAPES = {
    "bert": _bert_shapes,
    "xlm-roberta": _bert_shapes,
    "nomic_bert": _nomic_shapes,
    "modernbert": _modernbert_shapes,
}


def build(name, folder, **config_changes):
    """Writes the named model into `folder`, and returns the folder."""
    model = MODELS[name]
    folder.mkdir(parents=True, exist_ok=True)
    make_tokenizer, tokenizer_config = _TOKENIZERS[model.tokenizer]
    write_json(folder / "tokenizer.json", make_tokenizer())
    write_json(
        folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **tokenizer_config}
    )
    config = {"vocab_size": 523, **model.config, **config_changes}
    write_json(folder / "config.json", config)

    if config["model_type"] in _SHAPES:
        tensors = seeded(
            config["model_type"], _SHAPES[config["model_type"]](config, "architectures" in model.config)
        )
    else:
        prefix = "model." if name in EMBEDDERS else ""  # an embedder is saved without its wrapper
        tensors = {name.removeprefix(prefix): values for name, values in make_tensors(config).items()}
    (folder / "model.safetensors").write_bytes(encode_safetensors(tensors))
    if model.modules:
        _write_modules(folder, model, config["hidden_size"])
    return folder


def _write_modules(folder, model, width):
    listing = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for n, (kind, config) in enumerate(model.modules, 1):
        path = folder / f"{n}_{kind}"
        package = "sentence_transformers." + ("cross_encoder.modules" if kind == "LogitScore" else "models")
        listing.append({"idx": n, "name": str(n), "path": path.name, "type": f"{package}.{kind}"})
        if config is None:
            continue
        path.mkdir(exist_ok=True)
        write_json(
            path / "config.json", config | ({"word_embedding_dimension": width} if kind == "Pooling" else {})
        )
        if kind == "Dense":
            shape = (config["out_features"], config["in_features"])
            shapes = _with_biases({"linear": shape}, lambda _, bias=config["bias"]: bias)
        elif kind == "LayerNorm":
            shapes = _with_biases({"norm": (config["dimension"],)})
        else:
            continue
        (path / "model.safetensors").write_bytes(encode_safetensors(seeded(path.name, shapes)))
    write_json(folder / "modules.json", listing)
    transformer = {"max_seq_length": 600, "do_lower_case": False}
    write_json(folder / "sentence_bert_config.json", transformer | model.transformer)
    if model.template:
        (folder / "chat_template.jinja").write_text(model.template)
    write_json(folder / "config_sentence_transformers.json", {"prompts": model.prompts} | model.settings)
