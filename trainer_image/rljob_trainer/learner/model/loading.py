"""Loads a pretrained model so that each rank reads only its own shard of each weight."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.hooks import RemovableHandle

from rljob_api import InputError
from rljob_api.inputs import Pretrained
from rljob_trainer.learner.gpu import avoid_cudnn_attention
from rljob_trainer.learner.hardware import compute_dtype
from rljob_trainer.learner.mesh import Mesh
from rljob_trainer.learner.model import lora
from rljob_trainer.learner.model.architecture import auto_class_of, decoder_of, tower_weights, untrainable_kind
from rljob_trainer.learner.model.head import Distribution
from rljob_trainer.learner.model.master_weight import MasterWeight
from rljob_trainer.learner.model.merging import with_weights
from rljob_trainer.learner.model.missing_weights import load_whole
from rljob_trainer.learner.model.network import Network
from rljob_trainer.learner.model.parallelize import parallelize
from rljob_trainer.learner.model.rounding import in_precision
from rljob_trainer.learner.model.shards import corner_of, local, shard_of, sharded
from rljob_trainer.learner.model.shortcuts import choose_shortcuts, distribution_of
from rljob_trainer.learner.model.tower import Tower
from rljob_trainer.learner.model.unused_weights import unused_weights
from rljob_trainer.learner.world import Collective, World
from rljob_trainer.model_files.pretrained import folder_of, load_config, loading
from rljob_trainer.model_files.vision import vision_of, why_blind

# A module of experts in transformers sets its count of experts before it makes its parameters. Nearly every model calls
# that attribute num_experts, and LongCat-Flash has the other two names.
_EXPERT_COUNTS = ("num_experts", "num_routed_experts", "total_experts")


def load_network(
    source: Pretrained,
    world: World,
    mesh: Mesh,
    *,
    sampling: Distribution | None,
    trained: bool,
    longest: int,
    compile: bool = False,
    recompute: bool = False,
    max_image_pixels: int | None = None,
) -> Collective[Network]:
    """Loads a policy if `sampling` is given, and otherwise a reward model. No sequence may be longer than `longest`.

    transformers maps the files into memory without reading them. The model is then sharded on the meta device, and each
    rank copies its own rows out of the mapped files. Every parameter is in the precision of the arithmetic.
    """
    avoid_cudnn_attention()
    reward_model = sampling is None
    # The leader prepares the model's files once, for all ranks that share its cache.
    world.on_leader(lambda: with_weights(source))
    plain = with_weights(source)
    auto_class = auto_class_of(load_config(plain), reward_model=reward_model)
    with loading(plain, weights=True) as files, _experts_by_shard(mesh) if mesh.weights else nullcontext():
        options = files.options | ({"num_labels": 1} if reward_model else {})
        model = load_whole(auto_class, files.model, source.name, has_new_head=reward_model and trained, **options)
        unused = unused_weights(model, folder_of(files)) if trained and not reward_model else {}
    _prepare(model, source, reward_model=reward_model, trained=trained)
    distribution = sampling and distribution_of(model, sampling)
    network = Network(model, compute_dtype(source.dtype, world.device), world.device, distribution)
    network.unused_weights = unused
    stored = {name: parameter.detach() for name, parameter in model.named_parameters()}
    if vision := vision_of(plain, model.config, max_image_pixels):
        network.tower = Tower(model, vision, world.device)
        # An engine's frozen copy of a trained tower gets new weights at each step, so it must not keep its outputs.
        network.tower.keeps_outputs &= not source.train_vision
    if trained and not source.train_vision:
        network.original_weights = {name: stored[name] for name in tower_weights(model)}
    _empty_parameters(network)
    parallelize(network, mesh, compile=compile, recompute=recompute)
    _fill_parameters(network, stored)
    choose_shortcuts(network, world, longest)
    return network


def refuse_untrainable(source: Pretrained, *, reward_model: bool) -> None:
    config = load_config(source)
    if kind := untrainable_kind(config, reward_model=reward_model):
        role = "a reward model" if reward_model else "a policy"
        raise InputError(f"model {source.name} cannot be trained as {role}, because {config.model_type} is {kind}.")


def model_outline(source: Pretrained, *, reward_model: bool, trained: bool) -> Any:
    """Builds the model on the meta device from its configuration alone, without reading any weights."""
    refuse_untrainable(source, reward_model=reward_model)
    config = load_config(source)
    if reward_model:
        config.num_labels = 1
    options: dict[str, Any] = {"trust_remote_code": source.trust_remote_code}
    auto_class = auto_class_of(config, reward_model=reward_model)
    own_class = getattr(config, "auto_map", {}).get(auto_class.__name__)
    # A class name without "--" refers to the model's own repository.
    if source.trust_remote_code and own_class and "--" not in own_class:
        options["code_revision"] = source.revision
    with loading(source), torch.device("meta"):
        model = auto_class.from_config(config, **options)
        _prepare(model, source, reward_model=reward_model, trained=trained)
    return model


def _empty_parameters(network: Network) -> None:
    """Moves each parameter to the meta device, in the network's precision, and each buffer to the real device."""
    empty = {
        name: nn.Parameter(torch.empty(each.shape, dtype=network.dtype, device="meta"), each.requires_grad)
        for name, each in network.named_parameters()
    }
    _replace_parameters(network, empty)
    for module in network.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(network.device))


def _replace_parameters(module: nn.Module, parameters: dict[str, nn.Parameter]) -> None:
    """Replaces a module's parameters. A tied parameter is listed under its first name only, and stays tied."""
    new = {id(old): parameters[name] for name, old in module.named_parameters()}
    by_name = {name: new[id(old)] for name, old in module.named_parameters(remove_duplicate=False)}
    module.load_state_dict(by_name, strict=False, assign=True)


def _prepare(model: Any, source: Pretrained, *, reward_model: bool, trained: bool) -> None:
    if reward_model and not isinstance(getattr(model, "score", None), nn.Linear):
        raise InputError(f"{source.name} is not a decoder with a linear head named score, as a reward model must be.")
    if trained and source.train_vision and not vision_of(source, model.config):
        raise InputError(f"model.trainVision is set, and {why_blind(source, model.config)}.")
    model.requires_grad_(trained)
    for weight in tower_weights(model).values():
        weight.requires_grad_(trained and source.train_vision)
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        decoder_of(model).set_attn_implementation("eager")  # transformers' default kernel silently drops the cap.
    if trained and source.lora:
        lora.attach(model, source.lora, source, reward_model=reward_model)
    # The model always stays in eval mode. With dropout, the trainer would not score what the engine sampled.
    model.eval()


def _fill_parameters(network: Network, stored: dict[str, Tensor]) -> None:
    """Allocates each parameter on the device, and copies this rank's shard of the stored weight into it.

    A frozen copy of a model is rounded in the same way as the trained model, so that a KL term starts at 0. The base of
    an adapter is rounded to nearest instead, because vLLM loads the base from the model's files in that way.

    Stacks of experts are already on the device, so the weights are filled one by one and each stored one is let go.
    """
    is_base = hasattr(network.model, "peft_config")
    filled = {}
    for name, empty in network.model.named_parameters():
        own = torch.empty_like(local(empty), device=network.device)
        parameter = filled[name] = nn.Parameter(sharded(own, empty), empty.requires_grad)
        shard = shard_of(stored.pop(name), empty).to(network.device)
        if parameter.requires_grad:
            network.masters[name] = MasterWeight.of(name, parameter)
            network.masters[name].write(shard)
        else:
            own.copy_(shard if is_base else in_precision(name, shard, network.dtype, corner_of(empty)))
    _replace_parameters(network.model, filled)
    torch.cuda.empty_cache()


def _is_stack_of_experts(module: nn.Module, parameter: nn.Parameter) -> bool:
    """Returns whether a parameter holds one matrix for each of the experts that its module counts."""
    return parameter.dim() == 3 and any(getattr(module, count, None) == len(parameter) for count in _EXPERT_COUNTS)


def _experts_by_shard(mesh: Mesh) -> RemovableHandle:
    """Makes each stack of experts a DTensor while a model is built, so that a rank reads only its own experts.

    transformers stacks the experts of a layer into one tensor, and has to read them to do so. If the parameter is a
    DTensor, transformers reads only this rank's shard.
    """

    def shard_experts(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        is_unread_stack = parameter.is_meta and _is_stack_of_experts(module, parameter)
        if not is_unread_stack or isinstance(parameter, DTensor):
            return None
        dims = mesh.dims
        is_even = len(parameter) % dims.shards == 0
        if mesh.experts:
            within = _StridedShard(0, split_factor=dims.experts) if is_even else Replicate()
            axes, placements = mesh.experts["shards", "experts"], [within, Shard(0)]
        elif mesh.weights and is_even and dims.shards > 1:
            axes, placements = mesh.weights["shards"], [Shard(0)]
        else:
            return None
        own = parameter.detach().chunk(dims.shards if is_even else dims.experts)[0]
        return nn.Parameter(DTensor.from_local(own, axes, placements, shape=parameter.shape, stride=parameter.stride()))

    return register_module_parameter_registration_hook(shard_experts)  # type: ignore[arg-type]
