"""Names for ImageNet's WordNet ids."""

import re
from functools import cache

from timm.data import ImageNetInfo


@cache
def _names() -> dict[str, str]:
    from open_clip import IMAGENET_CLASSNAMES  # slow to import, and few sources need it

    synonyms = ImageNetInfo("imagenet-21k-goog").label_descriptions(as_dict=True)
    unambiguous = zip(ImageNetInfo("imagenet-1k").label_names(), IMAGENET_CLASSNAMES, strict=True)
    return {wnid: words.split(",")[0] for wnid, words in synonyms.items()} | dict(unambiguous)


def imagenet_name(label: str) -> str:
    """Return the name for a WordNet id. Any other label is returned as it is.

    The classes of ImageNet-1k get the names that CLIP is prompted with (Radford et al., 2021),
    because WordNet's own can mislead: its "crane" is both a bird and a machine.

    >>> imagenet_name("n01443537"), imagenet_name("n02231487")
    ('goldfish', 'stick insect')
    """
    return _names().get(label, label) if re.fullmatch(r"n\d{8}", label) else label
