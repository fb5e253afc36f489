"""The page that transcribes."""

from playwright.sync_api import expect

from bench import servers
from tests.console.driving import KEY, click, forgive
from tests.reference.speech import CLIPS, TINY


def test_a_file_and_the_microphone_are_written_down(visit, errors):
    with servers.cism(TINY, CISM_API_KEY=KEY) as server:
        page = visit(server, 360, 640)
        page.context.grant_permissions(["microphone"])
        click(page, "Speech", "link")
        transcript, chooser = page.locator("#heard"), page.get_by_label("Recording")
        chooser.set_input_files({"name": "a.mp3", "mimeType": "audio/mpeg", "buffer": b"no sound"})
        click(page, "Transcribe")
        expect(transcript.get_by_role("alert")).to_contain_text("damaged")
        forgive(errors, "400")
        chooser.set_input_files(CLIPS / "en.flac")
        click(page, "Transcribe")
        expect(transcript).to_contain_text("newspaper")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

        click(page, "Record")  # the browser's microphone plays the same clip
        expect(transcript).to_have_text("Listening…")
        page.wait_for_timeout(4000)
        click(page, "End recording")
        expect(transcript).to_contain_text("weather")
