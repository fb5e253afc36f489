"""Where an application keeps what its handlers share."""

from aiohttp import web

from cism_server.serving.service import Service
from cism_server.settings import Settings

SERVICE = web.AppKey("service", Service)
SETTINGS = web.AppKey("settings", Settings)
