import json
import shutil
import threading

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from rljob_api import Loss
from rljob_api.inputs import Lora
from rljob_trainer.inference.vllm_plugin.rljob_vllm import buckets
from rljob_trainer.learner.model import loading, lora, shard_writer, weights
from rljob_trainer.learner.model.shard_writer import ShardWriter
from rljob_trainer.learner.model.weights import Weights
from rljob_trainer.learner.world import World
from rljob_trainer.run.checkpoints import Checkpoints
from rljob_trainer.selftest.train_step import accumulate
from rljob_trainer.storage.store import Store
from tests.trainer.learner.gradients import (
    answer,
    learner_for,
    logprobs_of,
    plain_logprobs,
    plain_model,
    samples,
    save,
    state_of,
    write,
)


@pytest.mark.parametrize("shape", ["llama", "gpt2"])
def test_an_adapter_merges_into_a_plain_model_and_switches_off(model_of, shape, tmp_path):
    learner, sample = learner_for(model_of(shape), source={"lora": Lora(rank=4)}), answer([1, 6], [12, 13])
    before = logprobs_of(learner, sample)
    assert all("lora_" in name for name in learner.trained)
    for parameter in learner.trained.values():
        torch.nn.init.normal_(parameter, std=0.05)
    write(learner, model_of(shape), tmp_path)
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_of(shape)), tmp_path / "adapter")
    for loaded in (AutoModelForCausalLM.from_pretrained(tmp_path / "model"), adapted):
        torch.testing.assert_close(plain_logprobs(loaded, [1, 6], [12, 13]), logprobs_of(learner, sample))
    with lora.switched_off(learner.network.model):
        torch.testing.assert_close(logprobs_of(learner, sample), before)
    assert not torch.allclose(logprobs_of(learner, sample), before)


def with_vision(shape, model_of, folder):
    """Writes a checkpoint with a vision tower and a processor. Qwen's also has a head that transformers never loads."""
    shutil.copytree(model_of(shape), folder)
    (folder / "preprocessor_config.json").write_text('{"patch_size": 16}')
    if shape == "gemma3_text":
        tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        text = AutoConfig.from_pretrained(folder).to_dict()
        config = AutoConfig.for_model("gemma3", text_config=text, vision_config=tower, mm_tokens_per_image=4)
        AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    else:
        extra = {"mtp.fc.weight": torch.randn(4, 4)}
        save_file(load_file(folder / "model.safetensors") | extra, folder / "model.safetensors", {"format": "pt"})
    return folder


def tensors_in(folder):
    return {name: tensor for path in folder.glob("model*.safetensors") for name, tensor in load_file(path).items()}


@pytest.mark.parametrize("source", [{}, {"lora": Lora(rank=2)}], ids=["full", "lora"])
@pytest.mark.parametrize("shape", ["qwen3_5", "qwen3_5_moe", "gemma3_text"])
def test_a_saved_model_has_the_architecture_and_the_frozen_parts_of_the_loaded_one(model_of, shape, source, tmp_path):
    folder = with_vision(shape, model_of, tmp_path / "loaded")
    learner = learner_for(folder, source=source)
    learner.apply(accumulate(learner, samples(20), Loss()), 1, 1)
    write(learner, folder, tmp_path)
    before, after = tensors_in(folder), tensors_in(tmp_path / "model")
    changed = {name for name, tensor in before.items() if not torch.equal(tensor, after[name])}
    assert learner.network.takes_trees
    assert after.keys() == before.keys()
    assert changed and all("language_model" in name or "lm_head" in name for name in changed)
    assert all("language_model" in name or "lm_head" in name for name in learner.trained)
    assert type(plain_model(tmp_path / "model")) is type(plain_model(folder))
    configs = [AutoConfig.from_pretrained(each) for each in (folder, tmp_path / "model")]
    assert configs[0].architectures == configs[1].architectures
    assert configs[0].vision_config.to_dict() | {"dtype": "float32"} == configs[1].vision_config.to_dict()
    assert (tmp_path / "model/preprocessor_config.json").read_text() == '{"patch_size": 16}'
    if source:  # vLLM finds an adapter's modules by the names in the model's files.
        stored = load_file(tmp_path / "adapter/adapter_model.safetensors")
        adapted = {
            name.removeprefix("base_model.model.").rsplit(".", 2)[0] for name in stored if ".experts" not in name
        }
        assert adapted and {f"{name}.weight" for name in adapted} <= before.keys()
        with_peft = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
        ours = logprobs_of(learner, answer([1, 6], [12, 13]))
        torch.testing.assert_close(plain_logprobs(with_peft, [1, 6], [12, 13]), ours)


@pytest.mark.parametrize("source", [{}, {"lora": Lora(rank=2)}], ids=["full", "lora"])
def test_a_bfloat16_job_saves_a_float32_vision_tower_bit_for_bit(model_of, source, tmp_path):
    write(learner_for(model_of("qwen3_5"), source=source | {"dtype": "bfloat16"}), model_of("qwen3_5"), tmp_path)
    before, after = tensors_in(model_of("qwen3_5")), tensors_in(tmp_path / "model")
    tower = {name: tensor for name, tensor in before.items() if "visual" in name}
    assert {tensor.dtype for tensor in tower.values()} == {torch.float32}
    torch.testing.assert_close({name: after[name] for name in tower}, tower, rtol=0, atol=0)
    assert {after[name].dtype for name in after.keys() - tower.keys()} == {torch.bfloat16}


@pytest.mark.parametrize(("shape", "targets"), [("qwen3_5", None), ("qwen3_5_moe", None), ("qwen3_5_moe", ["experts"])])
def test_peft_refuses_to_put_an_adapter_on_the_language_model_alone(model_of, shape, targets, tmp_path):
    """The language model's weights have other names there, so the adapter would silently change nothing."""
    write(learner_for(model_of(shape), source={"lora": Lora(rank=2, targets=targets)}), model_of(shape), tmp_path)
    with pytest.raises(ValueError, match="found"):
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_of(shape)), tmp_path / "adapter")


def test_an_adapter_as_the_starting_model_keeps_its_bases_vision_tower(model_of, tmp_path):
    learner = learner_for(model_of("qwen3_5_moe"), source={"lora": Lora(rank=2)})
    for parameter in learner.trained.values():
        torch.nn.init.normal_(parameter, std=0.05)
    write(learner, model_of("qwen3_5_moe"), tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path / "cache"))
        merged = learner_for(tmp_path / "adapter")
    assert hasattr(merged.network.model.model, "visual")
    torch.testing.assert_close(*(logprobs_of(each, answer([1, 6], [12, 13])) for each in (merged, learner)))


@pytest.mark.parametrize("source", [{}, {"lora": Lora(rank=2)}], ids=["full", "lora"])
def test_a_checkpoint_of_the_text_part_alone_resumes_in_the_whole_model(model_of, source, tmp_path):
    """Earlier releases loaded Qwen 3.5 with AutoModelForCausalLM, whose weights have other names."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "auto_class_of", lambda *_, **__: AutoModelForCausalLM)
        earlier = learner_for(model_of("qwen3_5"), source=source)
    earlier.apply(accumulate(earlier, samples(20), Loss()), 1, 1)
    save(earlier, model_of("qwen3_5"), tmp_path)
    resumed = learner_for(model_of("qwen3_5"), source=source)
    Checkpoints(Store(tmp_path), World(), None).load(1, resumed)
    assert resumed.trained.keys() != earlier.trained.keys()
    torch.testing.assert_close(*(list(state_of(each).values()) for each in (resumed, earlier)), rtol=0, atol=0)


@pytest.mark.parametrize("shape", ["llama", "qwen3_moe"])
def test_a_large_model_is_written_in_shards_that_transformers_loads(model_of, shape, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "BUCKET_BYTES", 100_000)
    write(learner_for(model_of(shape)), model_of(shape), tmp_path)
    index = json.loads((tmp_path / "model/model.safetensors.index.json").read_text())
    written, original = (AutoModelForCausalLM.from_pretrained(each) for each in (tmp_path / "model", model_of(shape)))
    assert len(set(index["weight_map"].values())) > 2
    torch.testing.assert_close(written.state_dict(), original.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("method", "most"), [("write_model", 1), ("write_buckets", 2)])
def test_only_a_few_shards_wait_in_host_memory(model, tmp_path, monkeypatch, method, most):
    monkeypatch.setattr(weights, "BUCKET_BYTES", 1)
    view, reads, ahead, real = Weights(learner_for(model).network), [], [], shard_writer.save_file
    read, wait = view.read, shard_writer.wait
    may_write = threading.Semaphore(0)

    def wait_for_a_file(writes):
        may_write.release()
        wait(writes)

    def held_back(*args, **kwargs):
        """Writes a file only once the reading has stopped, so that the reading gets as far ahead as it can."""
        may_write.acquire()
        ahead.append(len(reads) - len(ahead))
        real(*args, **kwargs)

    monkeypatch.setattr(view, "read", lambda names: reads.append(names) or read(names))
    monkeypatch.setattr(shard_writer, "save_file", held_back)
    monkeypatch.setattr(shard_writer, "wait", wait_for_a_file)
    writer = ShardWriter(World(), None, backlog=1)
    try:
        getattr(writer, method)(view, tmp_path)
    finally:
        may_write.release(len(view.buckets()))
    writer.finish(tmp_path).result()
    assert len(reads) == 4
    assert max(ahead) == most  # While one file is being written, weight sync has the next one ready on the device.


def test_tensors_of_any_type_and_size_survive_a_bucket():
    torch.manual_seed(0)
    tensors = {"odd": torch.randn(3).bfloat16(), "scalar": torch.tensor(7), "turned": torch.randn(5, 2).T}
    contents = json.loads(json.dumps(buckets.contents_of(tensors)))
    torch.testing.assert_close(buckets.views(contents, buckets.to_buffer(tensors, torch.device("cpu"))), tensors)
