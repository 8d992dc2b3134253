"""Voilà, set up to serve the lessons offline and to end each one's kernel. It takes Voilà's own arguments."""

import re

from tornado.web import RedirectHandler
from traitlets.config import Config
from voila.app import Voila
from voila.tornado.handler import TornadoVoilaHandler

_START_PAGE = "voila/render/0_start.ipynb"
_REMOTE_STYLE = re.compile(r'<link rel="stylesheet" href="https://[^>]*>')  # icons, which no lesson uses
# A phone or a crashed tab does not say that it has left, so a kernel also ends once it has had no page for a while.
_CULLING = Config(MappingKernelManager=Config(cull_idle_timeout=120, cull_interval=30))


class LessonPage(TornadoVoilaHandler):
    def write(self, chunk: str) -> None:
        # Reading the token sets its cookie, without which the page's request to end its kernel is refused.
        _ = self.xsrf_token
        super().write(_REMOTE_STYLE.sub("", chunk))


class LessonServer(Voila):
    def init_handlers(self) -> list[tuple[object, ...]]:
        start = {"url": self.base_url + _START_PAGE, "permanent": False}
        handlers = [
            (route, LessonPage if kind is TornadoVoilaHandler else kind, *options)
            for route, kind, *options in super().init_handlers()
        ]
        return [(self.server_url, RedirectHandler, start), *handlers]


if __name__ == "__main__":
    LessonServer.launch_instance(config=_CULLING)
