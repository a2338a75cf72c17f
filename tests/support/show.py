"""A generated TV show and its two services. Each question asks for the colour of one clip."""

import base64
import io
import json
import random
import re

from PIL import Image

from omni_rl import Message

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255), "white": (255,) * 3}
PLACES = ("hall", "roof", "park", "shop")


def write_show(folder, episodes):
    """Frames, subtitles and questions, in LongVideoAgent's layout. Returns the questions."""
    colours, subtitles, questions = random.Random(0), {}, []
    for episode in range(episodes):
        for number, place in enumerate(PLACES):
            clip, colour = f"s01e{episode:02d}_seg01_clip_{number:02d}", colours.randrange(4)
            subtitles[clip] = f"At the {place}."
            (folder / "frames" / clip).mkdir(parents=True)
            picture = Image.new("RGB", (8, 8), list(COLOURS.values())[colour])
            for frame in (1, 16):
                picture.save(folder / "frames" / clip / f"{frame:05d}.jpg")
            options = {f"a{index}": name for index, name in enumerate(COLOURS)}
            row = {"q": f"What colour is the {place}?", "answer_idx": colour, "vid_name": clip}
            questions.append({**row, **options})
    (folder / "subtitles.json").write_text(json.dumps(subtitles))
    (folder / "questions.json").write_text(json.dumps(questions))
    return questions


def serve(body):
    """Both services: one reads subtitles, the other looks at the frames."""
    content = body["messages"][0]["content"]
    if isinstance(content, str):
        place = re.search(r"is the (\w+)", content)[1]
        return f"It is <clip> {re.search(rf'<(s01e[^>]+)>At the {place}', content)[1]} </clip>"
    encoded = content[0]["image_url"]["url"].removeprefix("data:image/jpeg;base64,")
    pixel = Image.open(io.BytesIO(base64.b64decode(encoded))).getpixel((0, 0))
    return next(
        name for name, rgb in COLOURS.items() if rgb == tuple(255 * (v > 127) for v in pixel)
    )


def env_words(folder, url):
    return [
        "data=long_tvqa",
        f"data.path={folder / 'questions.json'}",
        f"env.frames={folder / 'frames'}",
        f"env.subtitles={folder / 'subtitles.json'}",
        f"env.grounding.base_url={url}",
        f"env.vision.base_url={url}",
        "env.start=random",
    ]


def detective(last_message):
    """The right next reply."""
    if "<New_clip>" in last_message:
        return "<search>colour</search>"
    if "Visual Description" in last_message:
        seen = [index for index, name in enumerate(COLOURS) if name in last_message]
        return f"<answer>a{seen[0]}</answer>"
    return "<request_grounding></request_grounding>"


class Scripted:
    """A policy that gives these replies in turn. A function is given the last message's text."""

    def __init__(self, *replies):
        self.replies = list(replies)

    async def reply(self, messages):
        reply = self.replies.pop(0)
        if isinstance(reply, Exception):
            raise reply
        return Message("assistant", (reply(messages[-1].text) if callable(reply) else reply,))
