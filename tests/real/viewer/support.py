import re
from contextlib import contextmanager

from actors.cli.report import report
from tests.service.support import KEY, serving

PHONE = {"width": 390, "height": 800}
DRAWN = """
from actors import Step

class Drawn:
    def __init__(self, task): ...
    def reset(self): return 1
    def step(self, action): return Step(2, reward=action, terminated=True)

    @staticmethod
    def picture(observation, info, task):
        attack = "top.hacked = 1; console.error('ran')"
        return f'<svg width="9" height="9" onload="{attack}"><script>{attack}</script></svg>'
"""


def see(page, text, within="main"):
    """Waits until the text is visible. A number at its start is not taken for the end of a longer one."""
    pattern = re.compile(rf"(?<![\d,.]){re.escape(text)}") if text[0].isdigit() else text
    page.locator(within).get_by_text(pattern).filter(visible=True).first.wait_for()


def click(page, name, role="button"):
    page.get_by_role(role, name=name).first.click()


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_text_contents()]


def column(page, label):
    return texts(page, f"td[data-label='{label}']")


def is_drawn(page):
    return page.locator("img.picture").first.evaluate("image => image.decode().then(() => true)")


def is_in_view(page, selector):
    box = page.locator(selector).first.bounding_box()
    return box["y"] >= -1 and box["y"] + box["height"] <= page.viewport_size["height"]


def whole_transcript(page):
    page.locator(".transcript[data-whole]").last.wait_for()


def report_of(folder, *runs, **options):
    """The address of a new report."""
    report(*runs, out=folder / "report.html", **options)
    return (folder / "report.html").as_uri()


@contextmanager
def service(portal, page, *envs, **settings):
    """The address of a service's viewer, to which the page is signed in."""
    with portal.wrap_async_context_manager(serving(*envs, on_a_socket=True, **settings)) as client:
        address = str(client.base_url.join("/viewer/"))
        assert page.request.post(f"{address}sign-in", headers={"X-API-Key": KEY}).ok
        yield address
