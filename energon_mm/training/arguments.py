"""The flags `--dataloader-type energon-mm --energon-mm-config FILE`, and the config that they select."""

import argparse
from functools import cache

from energon_mm.core.config import Config
from energon_mm.core.errors import ConfigError
from energon_mm.pipeline.config_file import load_config
from energon_mm.training.megatron_internals import add_flag_choice, add_post_parse_hook, apply_bug_fixes

_LOADER_TYPE = "energon-mm"
#: The config section and key that are equivalent to each of these Megatron flags.
_CONFIG_KEYS_BY_FLAG = {"micro_batch_size": ("data", "batch_size"), "seq_length": ("sequence", "max_length")}

# The config is cached here because Megatron pickles `args` into checkpoints.
_load_cached_config = cache(load_config)


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add `--dataloader-type energon-mm` and the `--energon-mm-*` flags to Megatron's flags.

    Those are `--energon-mm-config`, `--energon-mm-restart-data` and `--energon-mm-allow-blend-change`.

    Pass it to `parse_and_validate_args` as the `extra_args_provider`. Parsing then reads the config, which gives the
    defaults of `--micro-batch-size` and `--seq-length`. It exits with status 2 if the config is invalid or conflicts
    with a flag.

    Args:
        parser: A parser that already has Megatron's flags.

    Returns:
        The same parser.
    """
    group = parser.add_argument_group(_LOADER_TYPE)
    group.add_argument("--energon-mm-config", metavar="FILE", help="the config for --dataloader-type energon-mm")
    group.add_argument(
        "--energon-mm-restart-data",
        action="store_true",
        help="when loading a checkpoint, start the data from its beginning and ignore the saved position",
    )
    group.add_argument(
        "--energon-mm-allow-blend-change",
        action="store_true",
        help="when loading a checkpoint, accept a changed blend; the sources that stay keep their position",
    )
    add_flag_choice(parser, "--dataloader-type", _LOADER_TYPE)

    def apply_config_or_exit(args: argparse.Namespace) -> None:
        try:
            _apply_config(args)
        except ConfigError as error:
            parser.exit(2, f"energon-mm: {error}\n")

    add_post_parse_hook(parser, apply_config_or_exit)
    return parser


def _apply_config(args: argparse.Namespace) -> None:
    """Set the sizes and the loader type that Megatron's validation of `args` requires."""
    if (args.dataloader_type == _LOADER_TYPE) != (args.energon_mm_config is not None):
        raise ConfigError("--dataloader-type energon-mm and --energon-mm-config FILE require each other; give both")
    if args.energon_mm_config is None:
        return
    _load_cached_config.cache_clear()  # The file may have changed since another parser read it.
    config = _load_cached_config(args.energon_mm_config)
    for flag, (section_name, key) in _CONFIG_KEYS_BY_FLAG.items():
        section = getattr(config, section_name)
        flag_value, config_value = getattr(args, flag), getattr(section, key)
        if flag_value is None:
            setattr(args, flag, config_value)
        elif key in section.model_fields_set and flag_value != config_value:
            raise ConfigError(
                f"--{flag.replace('_', '-')} {flag_value} conflicts with {section_name}.{key} {config_value} "
                f"in {args.energon_mm_config}; set only one of them"
            )
    if config.batch_format != "megatron":
        raise ConfigError(f"{args.energon_mm_config}: Megatron needs batch_format: megatron")
    if args.multiple_validation_sets:
        raise ConfigError("--multiple-validation-sets is not supported; list the sets in the blend file's val split")
    args.max_position_embeddings = args.max_position_embeddings or args.seq_length
    args.dataloader_type = "external"
    args.dataloader_save = args.save
    apply_bug_fixes()


def get_config(args: argparse.Namespace) -> Config:
    """Return the config that was read during parsing, with the batch size and the sequence length of `args`."""
    if getattr(args, "energon_mm_config", None) is None:
        raise ConfigError("pass --dataloader-type energon-mm --energon-mm-config FILE")
    config = _load_cached_config(args.energon_mm_config)
    return config.copy_with("data", batch_size=args.micro_batch_size).copy_with("sequence", max_length=args.seq_length)
