"""Voilà, with the start page in place of its list of files. It takes Voilà's own arguments."""

from tornado.web import RedirectHandler
from voila.app import Voila

_START_PAGE = "voila/render/0_start.ipynb"


class LessonServer(Voila):
    def init_handlers(self) -> list[tuple[object, ...]]:
        start = {"url": self.base_url + _START_PAGE, "permanent": False}
        return [(self.server_url, RedirectHandler, start), *super().init_handlers()]


if __name__ == "__main__":
    LessonServer.launch_instance()
