"""Models as people have them: folders, shards, other names, and files mistaken for them."""

import json
import shutil

import numpy as np
import pytest

from harness import PROGRAMS, assert_identical, error_of, load, run, save, source_file
from whole_models import CONFIGS, WHOLE, ReferenceModel

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

LLAMA = CONFIGS["llama"]
EMBEDDING = "model.embed_tokens.weight"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 548105171\n"


@pytest.fixture
def folder(tmp_path):
    ReferenceModel.draw(LLAMA).model.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def get_loss(cpu, config):
    parameters = ReferenceModel.draw(config).get_parameters()
    return cpu.run(config, parameters, *WHOLE, "--fill-missing")["loss"]


def refusal(*arguments):
    return error_of("te-run", *arguments, *WHOLE, "--device=cpu")


@pytest.mark.parametrize("family", ["gpt2", "llama", "mixtral", "qwen3_moe"])
def test_a_folder_has_the_config_and_the_weights(cpu, tmp_path, family):
    ReferenceModel.draw(CONFIGS[family]).model.save_pretrained(tmp_path / "model")
    assert_identical(
        cpu.run(tmp_path / "model", None, *WHOLE)["loss"], get_loss(cpu, CONFIGS[family])
    )


def test_shards(cpu, tmp_path):
    folder = tmp_path / "model"
    ReferenceModel.draw(LLAMA).model.save_pretrained(folder, max_shard_size="100KB")
    config, index = folder / "config.json", folder / "model.safetensors.index.json"
    shards = sorted(folder.glob("*.safetensors"))
    assert len(shards) > 2
    outputs, expected = tmp_path / "outputs.safetensors", get_loss(cpu, LLAMA)
    for arguments in (
        [folder],
        [config, "--weights", folder],
        [config, "--weights", index],
        [config, "--weights", *shards],
        [config, f"--weights={shards[0]}", shards[1], "--weights", *shards[2:]],
        ["--weights", *shards, config],
    ):
        run("te-run", *arguments, *WHOLE, "--device=cpu", "--outputs", outputs)
        assert_identical(load(outputs)["loss"], expected)

    for path in (config, index, shards[1]):
        assert "must be different files" in refusal(folder, "--outputs", path)
    assert "must be different files" in error_of("te-compile", folder, "-o", config)
    assert "only one FILE" in refusal(config, shards[0])
    assert "give every shard" in refusal(config, "--weights", *shards[1:])
    assert "holds weights, and no program" in refusal(index)
    shards[1].unlink()
    assert f"lists {shards[1].name}, which is not beside it" in refusal(folder)
    assert "is no index of weights" in refusal(config, "--weights", config)


def test_a_block_of_a_folder(cpu, folder):
    flags = ("--seq", 8, "--layer", 1)
    expected = cpu.run(LLAMA, None, *flags, "--weights", folder / "model.safetensors")
    assert_identical(cpu.run(folder, None, *flags)["y"], expected["y"])
    translated = run("te-translate", "--import-hf-config", folder).stdout
    assert translated == run("te-translate", "--import-hf-config", folder / "config.json").stdout


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        ("gpt2", "transformer.", ""),
        ("gpt2", "transformer.", "_orig_mod.transformer."),
        ("llama", ".self_attn.", "._orig_mod.self_attn."),
        ("llama", EMBEDDING, "lm_head.weight"),
        ("mixtral", "block_sparse_moe", "mlp"),
    ],
)
def test_other_names(cpu, tmp_path, family, old, new):
    config = CONFIGS[family]
    parameters = ReferenceModel.draw(config).get_parameters()
    renamed = {name.replace(old, new): tensor for name, tensor in parameters.items()}
    assert renamed.keys() != parameters.keys()
    paths = save(tmp_path / "a.safetensors", parameters), save(tmp_path / "b.safetensors", renamed)
    for flags, result in ((WHOLE, "loss"), (("--seq", 8, "--layer", 1), "y")):
        expected, actual = (cpu.run(config, None, *flags, "--weights", path) for path in paths)
        assert_identical(actual[result], expected[result])


def test_a_tied_weight_that_is_stored_twice(folder):
    path = folder / "model.safetensors"
    tensors = load(path)
    save(path, tensors | {"lm_head.weight": tensors[EMBEDDING]})
    assert not run("te-run", folder, *WHOLE, "--device=cpu").stderr
    save(path, tensors | {"lm_head.weight": -tensors[EMBEDDING]})
    assert "set tie_word_embeddings to false" in refusal(folder)


def test_blocks_that_the_config_lacks_are_noted(tmp_path, folder):
    config = source_file(LLAMA | {"num_hidden_layers": 1}, tmp_path)
    result = run("te-run", config, "--weights", folder, *WHOLE, "--device=cpu")
    assert "does not use these parameters of the checkpoint: model.layers.1." in result.stderr


def test_the_outputs_of_training_are_a_checkpoint(cpu, tmp_path, folder):
    flags = (*WHOLE, "--optimizer=adamw", "--learning-rate=0.01")
    trained = save(tmp_path / "trained.safetensors", cpu.run(folder, None, *flags))
    assert not run("te-run", folder, "--weights", trained, *WHOLE, "--device=cpu").stderr
    actual = cpu.run(folder, None, "--weights", trained, *WHOLE)
    assert_identical(actual["loss"], cpu.run(folder, None, *flags, "--steps=2")["loss"])


def test_masters_keep_all_bits_and_inputs_replace_a_folders_weights(cpu, folder):
    path = folder / "model.safetensors"
    tensors = {name: tensor * np.float32(1.001) for name, tensor in load(path).items()}
    save(path, tensors)
    flags = (*WHOLE, "--optimizer=adamw", "--fill-missing")
    still = cpu.run(folder, {"learning_rate": np.float32(0)}, *flags)
    assert_identical(still[f"master.{EMBEDDING}"], tensors[EMBEDDING])
    flags += ("--learning-rate=0.01",)
    resumed = cpu.run(folder, cpu.run(folder, None, *flags), *flags)
    assert_identical(resumed[EMBEDDING], cpu.run(folder, None, *flags, "--steps=2")[EMBEDDING])


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_files(folder, zipped):
    (folder / "model.safetensors").unlink()
    assert "has neither model.safetensors nor" in refusal(folder)
    path = folder / "pytorch_model.bin"
    torch.save({"weight": torch.ones(3)}, path, _use_new_zipfile_serialization=zipped)
    for arguments in ([folder], [path], [folder / "config.json", "--weights", path]):
        assert f"{path} is a PyTorch checkpoint" in refusal(*arguments)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_git_lfs_pointers(folder, name):
    (folder / name).write_text(POINTER)
    assert f"{folder / name} is a Git LFS pointer" in refusal(folder)


def test_gguf_files(tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(b"GGUF\3" + bytes(40))
    assert "is a GGUF file" in refusal(source_file(LLAMA, tmp_path), "--weights", path)


def test_weights_as_the_program(tmp_path, folder):
    # It is told by its first bytes, whatever its name and its size.
    path = shutil.copy(folder / "model.safetensors", tmp_path / "weights")
    with path.open("r+b") as file:
        file.truncate(3 << 30)
    assert "holds weights, and no program" in refusal(path)
    assert "holds weights, and no program" in error_of("te-compile", path, "-o", tmp_path / "out")
    assert "a folder without a config.json" in refusal(PROGRAMS)


def test_numbers_that_are_not_json(tmp_path):
    def translate(changes, **options):
        source = source_file(LLAMA | changes, tmp_path)
        return run("te-translate", "--import-hf-config", source, **options)

    ignored = {"limits": [np.inf, -np.inf, np.nan], 'a "NaN\\': "Infinity"}
    assert "[Infinity, -Infinity, NaN]" in json.dumps(ignored)
    assert translate(ignored).stdout == translate({}).stdout
    message = translate({"rms_norm_eps": np.inf}, check=False).stderr
    assert "'rms_norm_eps' is \"Infinity\", but must be a positive number" in message
