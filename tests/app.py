"""Drives the FiftyOne App in a browser."""

import re
from contextlib import contextmanager

import fiftyone as fo
from isolation import find_free_port
from playwright.sync_api import expect

expect.set_options(timeout=60_000)


@contextmanager
def open_app(browser, dataset, size=(1920, 1080), **options):
    session = fo.launch_app(dataset, remote=True, address="127.0.0.1", port=find_free_port(), **options)
    page = browser.new_page(viewport={"width": size[0], "height": size[1]})
    page.set_default_timeout(40_000)
    page.route(re.compile(r"^https?://(?!127\.0\.0\.1[:/])"), lambda route: route.abort())
    try:
        page.goto(f"http://127.0.0.1:{session.server_port}")
        page.get_by_text("Dismiss", exact=True).click()  # a first-visit pop-up swallows all clicks
        yield App(page, session)
    finally:
        page.close()
        fo.close_app()


class App:
    def __init__(self, page, session):
        self.page, self.session = page, session
        self.form = page.locator("[data-cy=operators-prompt-modal]")
        self.crops = page.locator("[data-cy=dualmem-crop]")

    def open_form(self, title):
        search = self.page.locator("[data-cy=operators-browser-search]")
        for _ in range(60):  # the key does nothing until the App has loaded its operators
            self.page.keyboard.press("`")
            self.page.wait_for_timeout(500)
            if search.is_visible():
                break
        self.page.keyboard.type(f"DualMem: {title}")
        self.page.locator("[data-cy=operators-browser]").get_by_text(f"DualMem: {title}").click()
        expect(self.form.get_by_role("button", name="Execute")).to_be_visible()

    def type_path(self, label, path):
        field = self.form.get_by_text(label, exact=True).locator("xpath=following::input[1]")
        field.fill(str(path))
        field.blur()
        self.page.wait_for_timeout(700)

    def execute(self, outcome):
        self.page.wait_for_timeout(700)
        self.form.get_by_role("button", name="Execute").click()
        expect(self.page.get_by_text(outcome)).to_be_visible()

    def close_result(self):
        self.page.get_by_role("button", name="Done").last.click()

    def open_panel(self, name):
        self.page.locator("[data-cy=new-panel-btn]").last.click()
        self.page.locator(f"[data-cy=new-panel-option-dualmem_{name}]").click()

    def select_tab(self, title):
        self.page.locator("[data-cy^=panel-tab-]").filter(has_text=title).click()

    def click_bar(self, plot, bar):
        point = self.page.locator(f"[data-cy=dualmem-{plot}] .point").nth(bar)
        point.scroll_into_view_if_needed()
        box = point.bounding_box()
        self.page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=3)
        self.page.wait_for_timeout(300)
        self.page.mouse.down()
        self.page.mouse.up()

    def move_slider(self, fraction):
        """Click the slider at `fraction` of its length."""
        rail = self.page.locator(".MuiSlider-root").last
        rail.click(position={"x": fraction * rail.bounding_box()["width"], "y": 12})

    def choose_run(self, key):
        self.page.get_by_text("Run", exact=True).locator(
            "xpath=following::*[@role='combobox' or @role='button'][1]"
        ).click()
        self.page.get_by_role("option", name=key, exact=True).click()

    def expect_text(self, text):
        expect(self.page.get_by_text(text).locator("visible=true").first).to_be_visible()

    def select_first_patch(self):
        self.page.locator("[data-cy=fo-grid] [data-cy=looker]").first.click(position={"x": 10, "y": 5})

    def expect_grid(self, text):
        expect(self.page.locator("[data-cy=entry-counts]")).to_contain_text(text)
