"""Reading a config file."""

import os
from collections.abc import Hashable, Mapping
from difflib import get_close_matches
from pathlib import Path

import yaml
from pydantic import BaseModel, ValidationError

from energon_mm.core.config import (
    LOCATION_SUFFIXES,
    AugmentationConfig,
    Config,
    DataConfig,
    ModelConfig,
    SequenceConfig,
)
from energon_mm.core.errors import ConfigError
from energon_mm.models.registry import load_model_type


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would silently keep the last value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, object]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> str:
        """JSON escapes an emoji as two surrogates, which PyYAML does not combine."""
        return super().construct_scalar(node).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def load_config(source: str | os.PathLike[str] | Mapping[str, object]) -> Config:
    """Read and validate a config.

    Args:
        source: A YAML or JSON file, whose relative paths start at its directory, or the same content as a dict.

    Raises:
        ConfigError: The file cannot be read, or a key is missing, unknown or invalid.
    """
    if isinstance(source, Mapping):
        return _validate_config(source, Path.cwd())
    path = Path(source)
    try:
        content = path.read_bytes()
        # JSON may be indented with tabs, and YAML may not.
        document = yaml.load(content.expandtabs() if path.suffix == ".json" else content, _StrictLoader)
        return _validate_config(document, path.absolute().parent)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} is not text; save it as UTF-8") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _validate_config(document: object, base_directory: Path) -> Config:
    if not isinstance(document, Mapping):
        raise ConfigError("a config needs the sections model and data")
    sections = {key: value for key, value in document.items() if value is not None}
    model = sections.get("model")
    options = ModelConfig
    if isinstance(model, Mapping):
        resolved = {key: _resolve_location(base_directory, key, value) for key, value in model.items()}
        sections["model"] = _validate_model(resolved)
        options = type(sections["model"])
    data = sections.get("data")
    if isinstance(data, Mapping) and isinstance(path := data.get("path"), str | os.PathLike):
        path = os.fspath(path)
        sections["data"] = {
            **data,
            "path": path if "://" in path else os.path.normpath(base_directory / Path(path).expanduser()),
        }
    if isinstance(functions := sections.get("augmentation"), Mapping):
        sections["augmentation"] = {
            kind: str(base_directory / value) if isinstance(value, str) and ".py:" in value else value
            for kind, value in functions.items()
        }
    return _validate_section(Config, sections, (), options)


def _validate_model(values: dict[str, object]) -> ModelConfig:
    if values.get("type") is None:
        given = {key: value for key, value in values.items() if key != "type"}
        if not isinstance(checkpoint := given.get("checkpoint"), str):
            raise ConfigError("model.checkpoint is required, as a directory or a hub id")
        # This imports transformers, which takes seconds. A file that cannot be parsed fails before that.
        from energon_mm.pipeline.type_inference import infer_model_section

        return infer_model_section(checkpoint, lambda defaults: _validate_model({**defaults, **given}))
    options = load_model_type(str(values["type"])).options
    return _validate_section(options, values, ("model",), options)


def _resolve_location(base_directory: Path, key: str, value: object) -> object:
    """Return the path of a checkpoint or template that exists in `base_directory`. Any other name is a hub id."""
    if not isinstance(value, str | os.PathLike) or not str(key).endswith(LOCATION_SUFFIXES):
        return value
    local = os.path.normpath(base_directory / os.path.expanduser(value))  # noqa: PTH111
    exists = os.path.isfile if key == "chat_template" else os.path.isdir
    return local if exists(local) or str(value).startswith(("./", "../")) else os.fspath(value)


def _validate_section[T: BaseModel](
    section: type[T], values: Mapping[str, object], prefix: tuple[str, ...], options: type[ModelConfig]
) -> T:
    try:
        return section.model_validate(values)
    except ValidationError as error:
        # A misspelled key also makes the correct one missing, and only the misspelling is reported.
        problem = min(error.errors(), key=lambda entry: entry["type"] != "extra_forbidden")
    key = ".".join(map(str, (*prefix, *problem["loc"])))
    if problem["type"] == "missing":
        raise ConfigError(f"{key} is required")
    if problem["type"] != "extra_forbidden":
        raise ConfigError(f"{key + ': ' if key else ''}{problem['msg'].removeprefix('Value error, ')}")
    sections: dict[str, type[BaseModel]] = {
        "model.": options,
        "data.": DataConfig,
        "sequence.": SequenceConfig,
        "augmentation.": AugmentationConfig,
        "": Config,
    }
    known = {
        name: f"{section_prefix}{name}" for section_prefix, fields in sections.items() for name in fields.model_fields
    }
    owner = f" for model type {values['type']}" if prefix else ""
    nearest = get_close_matches(key.rpartition(".")[2], known, 1, cutoff=0)[0]
    raise ConfigError(f"unknown key {key}{owner}; the nearest known one is {known[nearest]}")
