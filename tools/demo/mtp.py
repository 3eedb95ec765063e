"""The MTP layer as the model's definition gives it, built from transformers' own decoder layer."""

import copy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor, nn
from transformers import Qwen4ExpForCausalLM, Qwen4ExpTextConfig
from transformers.models.qwen4_exp import modeling_qwen4_exp as qwen


class Mtp(nn.Module):
    def __init__(self, config: Qwen4ExpTextConfig) -> None:
        super().__init__()
        config = copy.deepcopy(config)
        config.layer_types = [next(kind for kind in config.layer_types if kind != "linear_attention")]
        config.num_hidden_layers, config.ple_layer_ids = 1, []
        self.config, hidden = config, config.hidden_size
        self.pre_fc_norm_embedding = qwen.Qwen4ExpTextRMSNorm(hidden, eps=config.rms_norm_eps)
        self.pre_fc_norm_hidden = qwen.Qwen4ExpTextRMSNorm(config.hc_count * hidden, eps=config.rms_norm_eps)
        self.fc_embedding, self.fc_hidden = (nn.Linear(hidden, hidden, bias=False) for _ in range(2))
        self.layers = nn.ModuleList([qwen.Qwen4ExpTextDecoderLayer(config, 0)])
        self.hyper_connection_mixer = qwen.Qwen4ExpTextGatedResidual(config, use_combine=False)

    def forward(
        self, model: Qwen4ExpForCausalLM, streams: Tensor, following: Tensor, positions: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Map each position's streams and the token after it to the head's input and new streams."""
        token = self.fc_embedding(self.pre_fc_norm_embedding(model.model.embed_tokens(following)))
        each = self.pre_fc_norm_hidden(streams).unflatten(-1, (self.config.hc_count, -1))
        positions = torch.arange(following.shape[1], device=token.device)[None] if positions is None else positions
        rotation = model.model.rotary_emb(token, positions.expand(3, len(following), -1))
        mask = qwen.create_compression_mask(
            config=self.config, inputs_embeds=token, attention_mask=torch.ones_like(following), cache=None
        )
        streams = self.layers[0]((self.fc_hidden(each) + token[:, :, None]).flatten(-2), rotation, mask)
        return self.hyper_connection_mixer(streams), streams


def last_streams(model: Qwen4ExpForCausalLM, tokens: Tensor, **more: Any) -> Tensor:
    """What leaves the main model's last layer."""
    found = []
    with model.model.hyper_connection_mixer.register_forward_pre_hook(lambda _, inputs: found.append(inputs[0])):
        model.model(tokens, use_cache=False, **more)
    return found[0]


def add_to_checkpoint(folder: Path, mtp: Mtp) -> None:
    file = folder / "model.safetensors"
    tensors = load(file.read_bytes()) | {f"mtp.{name}": tensor.cpu() for name, tensor in mtp.state_dict().items()}
    file.write_bytes(save(tensors, {"format": "pt"}))
