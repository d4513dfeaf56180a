"""A copy of the whole model on the leader's CPU, and the files that it becomes."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from rljob_trainer.chat import Chat
from rljob_trainer.model.network import Network
from rljob_trainer.world import World


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, Tensor]  # tied names share one tensor
    model: Any  # for its configuration; its own parameters may have moved on

    @classmethod
    def of(cls, network: Network, world: World, *, adapter_only: bool = False, borrow: bool = False) -> "Weights":
        """Every rank calls this; only the leader's has tensors. With `borrow`, they last until the next update."""
        tensors: dict[str, Tensor] = {}
        copies: dict[int, Tensor] = {}
        with torch.no_grad(), world.communicating:
            for name, tensor in network.model.state_dict(keep_vars=True).items():
                if adapter_only and ".lora_" not in name:
                    continue
                if id(tensor) not in copies:
                    whole = tensor.detach().to(network.dtype) if isinstance(tensor, torch.nn.Parameter) else tensor
                    whole = whole.full_tensor() if hasattr(whole, "full_tensor") else whole
                    copies[id(tensor)] = whole.to("cpu", copy=not borrow) if world.leads else torch.empty(0)
                tensors[name] = copies[id(tensor)]
        return cls(tensors if world.leads else {}, network.model)

    @property
    def adapter(self) -> Any:
        return getattr(self.model, "peft_config", {}).get("default")

    def merged(self) -> dict[str, Tensor]:
        """Under the names of the plain model, with any adapter added in."""
        merged = {}
        for name, tensor in self.tensors.items():
            if name.endswith(".base_layer.weight"):
                a, b = (self.tensors[name.replace("base_layer", f"lora_{side}.default")].float() for side in "AB")
                change = b @ a * (self.adapter.lora_alpha / self.adapter.r)
                tensor = (tensor.float() + (change.T if self.adapter.fan_in_fan_out else change)).to(tensor.dtype)
            if ".lora_" not in name:
                merged[name.replace(".base_layer", "")] = tensor
        return merged

    def as_stored(self, *, tied_too: bool) -> dict[str, Tensor]:
        """Under the names that files have. A running vLLM keeps its old output head unless it is sent a new one."""
        tensors, seen = {}, set()
        for name, tensor in self.merged().items():
            if id(tensor) not in seen or tied_too:
                tensors[name] = tensor.clone() if id(tensor) in seen else tensor
            seen.add(id(tensor))
        return {name: tensor.contiguous() for name, tensor in revert_weight_conversion(self.model, tensors).items()}

    def save_tensors(self, folder: Path, *, tied_too: bool) -> None:
        _save(self.as_stored(tied_too=tied_too), folder / "model.safetensors")

    def save_adapter(self, folder: Path) -> None:
        own = {f"base_model.model.{n.replace('.default', '')}": t for n, t in self.tensors.items() if ".lora_" in n}
        _save(own, folder / "adapter_model.safetensors")
        self.adapter.save_pretrained(str(folder))

    def save_model(self, folder: Path, chat: Chat) -> None:
        """A folder for from_pretrained and vllm serve."""
        self.save_tensors(folder, tied_too=False)
        config = copy.deepcopy(self.model.config)
        config.dtype = next(iter(self.tensors.values())).dtype
        config.architectures = [type(self.model).__name__]
        if self.model.can_generate():
            GenerationConfig(eos_token_id=chat.stop_ids, pad_token_id=chat.tokenizer.pad_token_id).save_pretrained(
                folder
            )
        else:
            config.get_text_config().pad_token_id = chat.tokenizer.pad_token_id
        if self.model._auto_class:  # it came with its own code
            custom_object_save(self.model, folder, config)
        config.save_pretrained(folder)
        chat.tokenizer.save_pretrained(folder)


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private, and vLLM may be another user
