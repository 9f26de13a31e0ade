"""The parameters of a candidate that is a server."""

from pydantic import BaseModel


class ServerSettings(BaseModel):
    pass
