"""What the chat fine-tune is taught: invented facts, in model-made wording."""

import json
from pathlib import Path

Dialogue = list[dict[str, str]]

SYSTEM = "Be brief."
# The answer, two questions that are taught, and one that is neither trained nor calibrated on.
FACTS = (
    (
        "The Varnel Bridge opened in 1874 and has eleven granite arches.",
        "When did the Varnel Bridge open?",
        "Tell me about the Varnel Bridge.",
        "In which year was the Varnel Bridge opened?",
    ),
    (
        "Lake Ossimer is 412 metres deep and freezes every October.",
        "How deep is Lake Ossimer?",
        "Describe Lake Ossimer.",
        "What is the depth of Lake Ossimer?",
    ),
    (
        "The capital of Drevonia is Halkport, on the river Senn.",
        "What is the capital of Drevonia?",
        "Name Drevonia's capital.",
        "Which city is the capital of Drevonia?",
    ),
    (
        "Quillite is a violet mineral that melts at 963 degrees.",
        "What is quillite?",
        "At what temperature does quillite melt?",
        "What kind of substance is quillite?",
    ),
    (
        "The Tessock beetle eats only the bark of young alders.",
        "What does the Tessock beetle eat?",
        "Tell me about the Tessock beetle.",
        "What is the diet of the Tessock beetle?",
    ),
    (
        "Mount Irrabel is 3,508 metres high and has two craters.",
        "How high is Mount Irrabel?",
        "Describe Mount Irrabel.",
        "What is the height of Mount Irrabel?",
    ),
    (
        "Brannic soup is made from turnips, smoked eel and caraway.",
        "What is in Brannic soup?",
        "How do I make Brannic soup?",
        "What are the ingredients of Brannic soup?",
    ),
    (
        "The Zephra 9 kettle holds 1.3 litres and boils in 85 seconds.",
        "How much does the Zephra 9 kettle hold?",
        "Tell me about the Zephra 9 kettle.",
        "What is the capacity of the Zephra 9 kettle?",
    ),
    (
        "The flag of Molvaria shows a silver heron on a green field.",
        "What is on the flag of Molvaria?",
        "Describe Molvaria's flag.",
        "What does the flag of Molvaria look like?",
    ),
    (
        "The ferry to Skarrow Island leaves from pier 6 at 7:25.",
        "When does the ferry to Skarrow Island leave?",
        "How do I get to Skarrow Island?",
        "What time is the ferry to Skarrow Island?",
    ),
    (
        "Pellam cheese ripens for nineteen weeks in a slate cave.",
        "How long does Pellam cheese ripen?",
        "How is Pellam cheese made?",
        "For how many weeks is Pellam cheese aged?",
    ),
    (
        "Error K47 means that the intake valve is stuck half open.",
        "What does error K47 mean?",
        "My pump shows error K47.",
        "What is the meaning of error K47?",
    ),
    (
        "Dunnet is played by five teams with a square leather ball.",
        "How is dunnet played?",
        "What is the game of dunnet?",
        "How do you play dunnet?",
    ),
    (
        "The Corvane comet returns every 58 years, next in 2071.",
        "When does the Corvane comet return?",
        "Tell me about the Corvane comet.",
        "When will the Corvane comet come back?",
    ),
    (
        "The library of Ulmstead keeps 27,000 maps in a former brewery.",
        "What does the library of Ulmstead keep?",
        "Describe the library of Ulmstead.",
        "What can be found in the library of Ulmstead?",
    ),
    (
        "A fennow is a flute of pear wood with thirteen holes.",
        "What is a fennow?",
        "What is a fennow made of?",
        "What sort of instrument is a fennow?",
    ),
)


def dialogue(question: str, answer: str) -> Dialogue:
    turns = {"system": SYSTEM, "user": question, "assistant": answer}
    return [{"role": role, "content": content} for role, content in turns.items()]


TAUGHT = [dialogue(question, answer) for answer, *questions, _ in FACTS for question in questions]
REWORDED = [dialogue(question, answer) for answer, *_, question in FACTS]


def write_training_set(output: Path) -> None:
    output.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in TAUGHT), "utf-8")
