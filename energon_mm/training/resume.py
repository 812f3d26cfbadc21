"""Restoring a loader from the state that Megatron saved with a checkpoint."""

from functools import cache
from pathlib import Path

import torch
from megatron.training.checkpointing import get_checkpoint_name
from megatron.training.global_vars import get_args, get_run_config, get_train_state

from energon_mm.core.errors import DataError
from energon_mm.data.loader import Loader
from energon_mm.data.state.schema import LoaderState, get_world_size

_RESTART_HINT = "pass --energon-mm-restart-data for one launch"
_REMEDY = f"To restart the data, {_RESTART_HINT}"


def resume_loader(loader: Loader, replica_index: int) -> None:
    """Restore `loader` from the checkpoint that Megatron loaded, if any, unless `--energon-mm-restart-data` is set.

    Only after a change of the topology or the blend does a rank read the states of all saved ranks.
    """
    args, iteration = get_args(), get_train_state().iteration
    if not iteration or args.energon_mm_restart_data:
        return
    checkpoint = get_run_config().checkpoint
    directory = Path(get_checkpoint_name(checkpoint.load or checkpoint.save, iteration, return_base_dir=True))
    # The subdirectory's name depends on whether the run that saved it had pipeline stages.
    paths = {path.name: path for path in directory.glob("mp_rank_00*/train_dataloader_dprank*.pt")}

    @cache
    def load_state(rank: int) -> LoaderState:
        if (path := paths.get(_get_filename(rank))) is None:
            raise DataError(
                f"{directory} has no {_get_filename(rank)}, so the position in the data is unknown. {_REMEDY}"
            )
        try:
            state = torch.load(path, weights_only=True)["dataloader_state_dict"]
            get_world_size(state)  # Another loader's state has none.
        except Exception as error:
            raise DataError(f"{path} is damaged ({type(error).__name__}). {_REMEDY}") from error
        return state

    # The files of higher ranks may be left from an earlier run that saved the same iteration.
    saved_ranks = range(get_world_size(load_state(0)))
    state = load_state(replica_index if replica_index in saved_ranks else 0)
    loader.restore_state(
        state if loader.is_own_state(state) else [load_state(rank) for rank in saved_ranks],
        _RESTART_HINT,
        allow_blend_change=args.energon_mm_allow_blend_change,
        blend_hint="--energon-mm-allow-blend-change",
    )


def _get_filename(rank: int) -> str:
    return f"train_dataloader_dprank{rank:03d}.pt"
