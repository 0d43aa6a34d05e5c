"""Random recipes and their settings."""

RECIPES = ("bf16", "delayed", "current", "block", "mxfp8", "nvfp4")

_SWITCH = ("true", "false")
# The flag, the option of te-apply-recipe, the recipes that read it, and its values.
SETTINGS = (
    ("fp8-format", "format", "delayed current block mxfp8", ("hybrid", "e4m3")),
    ("margin", "margin", "delayed", (1, 3)),
    ("amax-history", "history", "delayed", (1, 2, 40)),
    ("amax-algorithm", "algorithm", "delayed", ("max", "most_recent")),
    ("amax-epsilon", "epsilon", "current block", (0.5, 4.0)),
    ("power-of-two-scales", "power-of-two", "current block", _SWITCH),
    ("square-weights", "square-weights", "block mxfp8 nvfp4", _SWITCH),
    ("hadamard", "hadamard", "nvfp4", _SWITCH),
    ("stochastic-rounding", "stochastic-rounding", "nvfp4", _SWITCH),
)
# All delayed layers of a program must agree on these.
SHARED = ("history", "algorithm")

# What only a layer's own recipe can say.
_WITHOUT_FLAGS = (
    ("gradient", "current block", ("<epsilon = 0.25, power_of_two = true>",)),
    ("input", "current block", ("<power_of_two = false>",)),
    ("fast_fprop", "delayed current", _SWITCH),
    ("fast_wgrad", "delayed current", _SWITCH),
    ("backward", "current block mxfp8 nvfp4", ("high_precision", "dequantized")),
)


def _draw(random, recipe, settings):
    return {
        name: random.choice(values)
        for *_, name, readers, values in settings
        if recipe in readers.split() and random.random() < 0.3
    }


def draw_recipe(random):
    """The options of te-apply-recipe."""
    recipe = random.choice(RECIPES)
    return {"recipe": recipe} | _draw(random, recipe, SETTINGS)


def get_flags(options):
    flags = {option: flag for flag, option, *_ in SETTINGS}
    return {flags.get(option, option): value for option, value in options.items()}


def draw_recipe_attribute(random):
    recipe = random.choice(RECIPES)
    settings = _draw(random, recipe, SETTINGS + _WITHOUT_FLAGS)
    if recipe == "block" and random.random() < 0.3:
        settings["square-weights"] = "false"
        settings[random.choice(["square_inputs", "square_gradients"])] = "true"
    listed = [f"{k.replace('-', '_')} = {v}" for k, v in settings.items() if k not in SHARED]
    return f"#te.recipe<{', '.join([recipe, *listed])}>"
