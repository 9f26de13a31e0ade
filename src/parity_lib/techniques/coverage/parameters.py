"""How far the added passes go."""

from typing import Annotated

from pydantic import Field

from parity_lib.core.fields import Count
from parity_lib.core.settings import Settings


class CoverageParameters(Settings):
    context: Annotated[Count, Field(le=2**20)] | None = None
    batch: Annotated[Count, Field(le=1024)] | None = None
    quick: bool | None = None
