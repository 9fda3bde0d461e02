"""A small, randomly initialised model of each family."""

import copy

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fusejit

SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "pad_token_id": 0}
ATTENTION = {"intermediate_size": 136, "num_attention_heads": 4, "num_key_value_heads": 2}
HEADS = ATTENTION | {"head_dim": 24}

NORM, ROPE, LOSS = (
    "fused(pow, mean, add, rsqrt, mul)",
    "fused(apply_rotary_pos_emb)",
    "cross_entropy",
)
SILU, GELU = "fused(silu, mul)", "fused(gelu, mul)"
CONV = "causal_conv1d, causal_conv1d_update"
MIXER = f"{CONV}, selective_scan, selective_state_update"

# Those of deploy/families.json, with a config and how many modules patch() should move onto what.
FAMILIES = {
    "llama": (ATTENTION, {NORM: 5, SILU: 2, ROPE: 2}),
    "mistral": (ATTENTION | {"hidden_act": "gelu"}, {NORM: 5, GELU: 2, ROPE: 2}),
    "qwen2": (ATTENTION, {NORM: 5, SILU: 2, ROPE: 2}),
    "qwen3": (HEADS, {NORM: 9, SILU: 2, ROPE: 2}),
    "gemma": (HEADS, {NORM: 5, GELU: 2, ROPE: 2}),
    "gemma2": (HEADS, {NORM: 9, GELU: 2, ROPE: 2}),
    "gemma3_text": (HEADS, {NORM: 13, GELU: 2, ROPE: 2}),
    "mamba": ({}, {NORM: 3, MIXER: 2}),
    "falcon_mamba": ({}, {NORM: 9, MIXER: 2}),
    "mamba2": (
        {"num_heads": 8, "head_dim": 16, "n_groups": 2, "state_size": 16, "chunk_size": 8},
        {NORM: 5, MIXER.replace("selective_scan", "ssd"): 2},
    ),
    "jamba": (
        ATTENTION | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2},
        {NORM: 8, SILU: 2, MIXER: 1},
    ),
    "lfm2": (
        ATTENTION | {"full_attn_idxs": [1], "block_multiple_of": 16},
        {NORM: 7, SILU: 2, CONV: 1, ROPE: 1},
    ),
}


def small_config(family, **changes):
    return transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family][0] | changes)


def model_of(config, device, dtype=torch.float32, kind=transformers.AutoModelForCausalLM):
    """Its norms' weights vary, and all parameters are exact in bf16."""
    torch.manual_seed(0)
    with torch.device(device):
        model = kind.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter += torch.randn_like(parameter) / 4
            parameter.copy_(parameter.bfloat16())
    return model.to(device, dtype).eval()  # Some families make a parameter on the CPU regardless.


def tokens(model, batch, length):
    generator = torch.Generator().manual_seed(length)
    size = model.config.get_text_config().vocab_size
    drawn = torch.randint(1, size, (batch, length), generator=generator)
    return drawn.to(model.device)


def generate(model, prompt, count, **options):
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False} | options
    return model.generate(prompt, min_new_tokens=count, max_new_tokens=count, **options)


def logits_and_gradients(model, prompt, is_training=True):
    result = model.train(is_training)(prompt, labels=prompt, use_cache=False)
    trained = [each for each in model.parameters() if each.requires_grad]
    gradients = torch.autograd.grad(result.loss, trained, materialize_grads=True)
    return result.logits.detach().float(), torch.cat([each.float().flatten() for each in gradients])


def pair(config, device, dtype=torch.float32):
    plain, patched = model_of(config, device, dtype), model_of(config, device, dtype)
    fusejit.patch(patched)
    return plain, patched


# One layer of each kind: a family, and where the layer is in it.
LAYERS = {
    "norm": ("llama", "model.norm"),
    "gemma norm": ("gemma", "model.norm"),
    "weightless norm": ("falcon_mamba", "backbone.layers.0.mixer.b_layernorm"),
    "gated norm": ("mamba2", "backbone.layers.0.mixer.norm"),
    "mlp": ("llama", "model.layers.0.mlp"),
    "lfm2 mlp": ("lfm2", "model.layers.0.feed_forward"),
    "mixer": ("mamba", "backbone.layers.0.mixer"),
}


def layer_pair(name, device):
    """The layer as it is, the same patched, and how many tensors of width 64 it takes."""
    family, path = LAYERS[name]
    sizes = {"hidden_size": 32, "num_heads": 4, "n_groups": 1} if family == "mamba2" else {}
    plain = model_of(small_config(family, **sizes), device).get_submodule(path)
    patched = copy.deepcopy(plain)
    fusejit.patch(patched)
    return plain, patched, 1 + (name == "gated norm")


class Watch(TorchDispatchMode):
    """Notes which of our operators are called, how many fused functions, and the largest tensor."""

    def __init__(self):
        super().__init__()
        self.seen, self.count, self.most_bytes = set(), 0, 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "fusejit":
            self.seen.add(name := operator.name().removeprefix("fusejit::"))
            self.count += name == "fused"
        result = operator(*arguments, **options or {})
        made = [each.nbytes for each in tree_leaves(result) if type(each) is torch.Tensor]
        self.most_bytes = max([self.most_bytes, *made])
        return result


def assert_near(ours, theirs):
    assert (ours - theirs).norm() <= 1e-4 * theirs.norm()
