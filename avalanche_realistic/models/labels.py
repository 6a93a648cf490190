"""Names for ImageNet's WordNet ids."""

import re
from functools import cache

from timm.data import ImageNetInfo


@cache
def _descriptions() -> dict[str, str]:
    return ImageNetInfo("imagenet-21k-goog").label_descriptions(as_dict=True)


def imagenet_name(label: str) -> str:
    """The usual name for a WordNet id. Any other label is returned as it is.

    >>> imagenet_name("n01443537")
    'goldfish'
    """
    is_id = re.fullmatch(r"n\d{8}", label)
    return _descriptions().get(label, label).split(",")[0] if is_id else label
