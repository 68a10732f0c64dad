"""nano is exported as the architecture that it shrinks."""

from kinoloom.families.formats import Formats
from kinoloom.families.hunyuan15.formats import hunyuan_formats
from kinoloom.families.nano import Nano


def describe(family: Nano) -> Formats:
    return hunyuan_formats({})
