"""A prompt, and all that follows from it alone. It is kept once, however many choices and requests have it."""

from array import array
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from ekiden_engine.scheduling.image_tiles import ImageTile, place_image_tiles
from ekiden_transport.protocol.cache_key import BlockHash, CacheKey
from ekiden_transport.protocol.messages import EngineInfo, Image, Submit


@dataclass(eq=False)
class Prompt:
    """The tokens and pictures that a request starts from."""

    token_ids: "array[int]"
    images: list[Image]
    image_tiles: list[ImageTile]
    cache_key: CacheKey
    block_hashes: list[BlockHash] = field(default_factory=list)  # Of its full blocks, as far as anybody has asked.


_in_use: WeakValueDictionary[object, Prompt] = WeakValueDictionary()


def share_prompt(request: Submit, info: EngineInfo) -> Prompt:
    """The request's prompt: the very object that another request has, if theirs are equal."""
    token_ids = array("i", request.prompt_token_ids)
    cache_key = CacheKey.of(request)
    name = cache_key.prefix_digest(token_ids), info.block_size, info.image_format
    prompt = _in_use.get(name)
    if prompt is None:
        image_tiles = place_image_tiles(request, info.image_format)
        prompt = _in_use[name] = Prompt(token_ids, request.images, image_tiles, cache_key)
    return prompt
