"""A model type with no vision encoder: each square of pixels is one token."""

from pydantic import PositiveInt

from energon_mm.extension import (
    Fit,
    Modality,
    ModelType,
    Placeholder,
    Plan,
    Resize,
    VisionConfig,
    chat_model,
    image_recipe,
    load_part,
)


class Options(VisionConfig):
    patch_size: PositiveInt = 30


class RawPatches(Modality):
    name, encoder = "images", "patch_projection"
    placeholder = Placeholder("<patch>", suffix="\n")

    def __init__(self, options):
        self.options, self.side = options, options.patch_size

    def fit(self, height, width):
        size = tuple(max(1, round(length / self.side)) * self.side for length in (height, width))
        return Fit((Resize(*size, "bilinear"),), size)

    def plan(self, media):
        recipe = image_recipe(media, self.options, self.fit)  # Reads the header only.
        height, width = recipe.fit.canvas
        return Plan([height * width // self.side**2], recipe)

    def load(self, media, plan):
        return plan.recipe.load(media)  # {"pixels": uint8 [1,H,W,3]}

    def finish(self, items, target):
        squares = [item["pixels"][0].unfold(0, self.side, self.side).unfold(1, self.side, self.side) for item in items]
        return {"patches": target.padded([square.flatten(2).flatten(0, 1) / 255 for square in squares])}


def build(options):
    return chat_model(options, load_part("Tokenizer", options), {"image": RawPatches(options)})


MODEL_TYPE = ModelType(Options, build)
