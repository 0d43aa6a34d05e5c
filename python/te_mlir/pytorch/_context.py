"""The contexts that choose a recipe, and activation checkpointing under them."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint

from te_mlir.common import recipe as recipes
from te_mlir.pytorch._options import warn
from te_mlir.pytorch._parallel import distribute_when_saved
from te_mlir.pytorch._scaling import update_after_backward, update_scales


class Setting(NamedTuple):
    """What a call needs to know of its recipe."""

    attribute: str
    # Not zero under delayed scaling alone.
    history_length: int = 0
    # The name of the process group over which amaxes are reduced; "" is the world.
    group: str | None = None
    calibrating: bool = False


class Tape:
    """The scales that each delayed call of a checkpointed forward used, in order."""

    def __init__(self) -> None:
        self.scales: list[torch.Tensor] = []
        # Set while the forward is being repeated.
        self.replay: Iterator[torch.Tensor] | None = None


class _Ambient(threading.local):
    def __init__(self) -> None:
        self.setting: Setting | None = None
        # What each open autocast has replaced. One that decorates a function serves many threads.
        self.outer: tuple[Setting | None, ...] = ()
        # Of quantized_model_init.
        self.storage: Setting | None = None
        self.keeps_initial_values = False
        # Of the checkpoints that are open, outermost first.
        self.tapes: tuple[Tape, ...] = ()
        # Reentrant checkpointing runs a training forward with gradients off.
        self.training = False


ambient = _Ambient()


def _get_default_recipe() -> recipes.Recipe:
    major = torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else 0
    if major in (10, 11):
        return recipes.MXFP8BlockScaling()
    return recipes.Float8CurrentScaling() if major == 12 else recipes.DelayedScaling()


def _get_setting(
    recipe: recipes.Recipe | None, group: Any = None, calibrating: bool = False
) -> Setting:
    recipe = _get_default_recipe() if recipe is None else recipe
    if not isinstance(recipe, recipes.Recipe):
        raise TypeError(f"recipe must come from te_mlir.common.recipe, but is {recipe!r}")
    if isinstance(recipe, recipes.DelayedScaling):
        name = "" if group is None else group.group_name
        length = recipe.amax_history_len
        return Setting(recipe._attribute, length, name if recipe.reduce_amax else None, calibrating)
    return Setting(recipe._attribute)


def _require_switch(enabled: object) -> None:
    if isinstance(enabled, recipes.Recipe):
        raise TypeError("the first argument is `enabled`; pass the recipe by keyword")


class autocast(contextlib.ContextDecorator):
    """Quantizes the GEMMs of the forward passes inside it. Backward follows its forward.

    With `enabled=False, calibrating=True` results stay unquantized, and scales are still learnt.
    """

    def __init__(
        self,
        enabled: bool = True,
        calibrating: bool = False,
        recipe: recipes.Recipe | None = None,
        amax_reduction_group: Any = None,
    ) -> None:
        _require_switch(enabled)
        self._setting = None
        if enabled or calibrating:
            setting = _get_setting(recipe, amax_reduction_group, not enabled)
            if enabled or setting.history_length:
                self._setting = setting
            else:
                warn("calibrating has nothing to learn; only DelayedScaling has state")

    def __enter__(self) -> None:
        ambient.outer = (*ambient.outer, ambient.setting)
        ambient.setting = self._setting

    def __exit__(self, *exception: object) -> None:
        ambient.setting, ambient.outer = ambient.outer[-1], ambient.outer[:-1]
        # Otherwise the update waits for the end of the backward pass.
        if not (ambient.outer or exception[0] or torch.compiler.is_compiling() or is_in_backward()):
            update_scales()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: recipes.Recipe | None = None,
    fp8_group: Any = None,
) -> autocast:
    """`autocast` under its former names."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)


@contextlib.contextmanager
def quantized_model_init(
    enabled: bool = True,
    recipe: recipes.Recipe | None = None,
    preserve_high_precision_init_val: bool = False,
) -> Iterator[None]:
    """Modules built inside it keep only quantized weights. Under `no_grad` those are frozen."""
    _require_switch(enabled)
    if enabled and getattr(recipe, "backward_override", None) == "high_precision":
        raise ValueError(
            "backward_override='high_precision' needs the weights that quantized_model_init drops"
        )
    outer = ambient.storage, ambient.keeps_initial_values
    ambient.storage = _get_setting(recipe) if enabled else None
    ambient.keeps_initial_values = preserve_high_precision_init_val
    try:
        yield
    finally:
        ambient.storage, ambient.keeps_initial_values = outer


class _Pass:
    """The original or the repeated forward of one checkpoint. It can be entered many times."""

    def __init__(self, tape: Tape, repeats: bool) -> None:
        self._tape, self._repeats = tape, repeats
        self._setting = ambient.setting
        self._training = ambient.training or torch.is_grad_enabled()

    def __enter__(self) -> None:
        if self._repeats and is_in_backward():
            # Before a reentrant checkpoint starts a backward pass of its own.
            update_after_backward()
        self._outer = ambient.setting, ambient.tapes, ambient.training
        self._tape.replay = iter(self._tape.scales) if self._repeats else None
        ambient.tapes = (self._tape,) if self._repeats else (*ambient.tapes, self._tape)
        ambient.setting = self._setting
        # Without reentrance gradients stay on, and a no_grad block inside is meant.
        ambient.training = self._training and not torch.is_grad_enabled()

    def __exit__(self, *exception: object) -> None:
        ambient.setting, ambient.tapes, ambient.training = self._outer


def checkpoint_contexts() -> tuple[_Pass, _Pass]:
    """The `context_fn` under which `torch.utils.checkpoint` repeats the recipe and its scales."""
    tape = Tape()
    return _Pass(tape, repeats=False), _Pass(tape, repeats=True)


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool = True,
    distribute_saved_activations: bool = False,
    get_rng_state_tracker: Callable[[], Any] | None = None,
    tp_group: Any = None,
    context_fn: Callable[[], tuple[Any, Any]] = torch.utils.checkpoint.noop_context_fn,
    determinism_check: str = "default",
    debug: bool = False,
    **kwargs: Any,
) -> Any:
    """Runs `function` again in backward, with the recipe, scales and random state that it had."""
    saving: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    if distribute_saved_activations and torch.distributed.is_initialized():
        group = tp_group or torch.distributed.group.WORLD
        saving = distribute_when_saved(args[0], group)
    passes = list(zip(checkpoint_contexts(), context_fn(), strict=True))
    tracker = get_rng_state_tracker and get_rng_state_tracker()
    first_states = tracker and tracker.get_states()
    has_run = False

    def run(*inputs: Any) -> Any:
        nonlocal has_run
        (ours, theirs), repeats, has_run = passes[has_run], has_run, True
        with ours, theirs, contextlib.ExitStack() as restore:
            if tracker and repeats:
                restore.callback(tracker.set_states, tracker.get_states())
                tracker.set_states(first_states)
            return function(*inputs, **kwargs)

    with saving:
        return torch.utils.checkpoint.checkpoint(
            run,
            *args,
            use_reentrant=use_reentrant,
            determinism_check=determinism_check,
            debug=debug,
        )
