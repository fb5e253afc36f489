"""What a user does in the console."""

from playwright.sync_api import expect

KEY = "open-sesame"

expect.set_options(timeout=60_000)


def get(page, path):
    url = page.url.partition("#")[0] + path
    return page.request.get(url, headers={"Authorization": f"Bearer {KEY}"}).json()


def click(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).click()


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_label("API key").press("Enter")


def say(page, text):
    page.get_by_label("Prompt", exact=True).fill(text)
    click(page, "Send")
    return page.locator(".reply").last


def load(page, name, precision="", threads=""):
    click(page, "Models", "link")
    page.get_by_label("Hugging Face id").fill(name)
    page.get_by_label("Precision").select_option(precision)
    page.get_by_label("Threads").fill(threads)
    click(page, "Load")
