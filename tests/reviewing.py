"""Drives the Review panel in a browser, with the keyboard."""

import string

from app import expect

_READ_TILES_SCRIPT = """tiles => tiles.map(tile => ({
    ...tile.dataset,
    box: tile.dataset.box.split(",").map(Number),
    caption: tile.querySelector("[data-cy=dualmem-caption]").textContent,
}))"""


class Reviewer:
    def __init__(self, app, name):
        self.page, self.presses = app.page, 0
        self.panel = self.page.locator("[data-cy=dualmem-review]")
        self.tile = self.panel.locator("[data-cy=dualmem-tile]")
        if not self.panel.count():
            app.open_panel("review")
        self.panel.get_by_placeholder("Your name").fill(name)
        self.page.keyboard.press("Enter")
        expect(self.tile.first).to_be_visible()

    @property
    def tiles(self):
        return self.tile.evaluate_all(_READ_TILES_SCRIPT)

    @property
    def has_unseen(self):
        return self.panel.locator(".dm-grid").evaluate(
            "grid => grid.scrollHeight - grid.scrollTop > grid.clientHeight + 2"
        )

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
            self.presses += 1

    def toggle_tile(self, index):
        self.press_keys(string.ascii_lowercase[index])

    def set_class_name(self, text, key="Enter"):
        self.press_keys("/")
        self.page.keyboard.type(text)
        self.page.keyboard.press(key)
        expect(self.panel.get_by_placeholder("Class name")).to_be_hidden()

    def submit_page(self):
        first = self.tiles[0]["id"]
        while self.has_unseen:
            self.press_keys("Enter")
        self.press_keys("Enter")
        expect(self.panel.locator(f"[data-id='{first}']")).to_have_count(0)
        expect(self.panel.get_by_text("Loading")).to_have_count(0)

    def assert_text(self, text):
        expect(self.panel).to_contain_text(text)

    def wait_until_saved(self):
        expect(self.panel.locator("[data-cy=dualmem-saved]")).to_have_text("All saved")
