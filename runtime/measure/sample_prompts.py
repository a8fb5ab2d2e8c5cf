"""Ordinary requests, by kind, for whatever measures a draft."""

from ...formats.prompts import TaskPrompt

PROMPTS: dict[str, tuple[str, ...]] = {
    "code": (
        "Write a Python function that returns the second largest number in a list.",
        "Write a JavaScript function that counts the words in a sentence.",
        "Write a Python class for a bank account with deposit and withdraw methods.",
        "Write an SQL query that lists the five customers who placed the most orders.",
        "How do I read a CSV file in Python and print the average of one column?",
        "Write a C function that swaps two integers, and show how to call it.",
    ),
    "arithmetic": (
        "A bakery sells 48 loaves a day at $3 each. How much does it take in 6 days? "
        "Show your steps.",
        "What is 15% of 240? Explain step by step.",
        "A train covers 210 km in 3 hours. How far does it go in 5 hours at the same speed?",
        "Solve for x: 7x + 12 = 61. Show each step.",
        "I have 95 stickers and give 13 to each of 4 friends. How many do I have left?",
        "Find the area and the perimeter of a garden that is 14 m long and 9 m wide.",
    ),
    "explanation": (
        "Why do we have seasons?",
        "Explain how a refrigerator keeps food cold.",
        "What is the difference between a debit card and a credit card?",
    ),
    "advice": (
        "I have a job interview next week. How should I prepare?",
        "My houseplant's leaves are turning yellow. What should I do?",
        "How can I save money on groceries?",
    ),
    "writing": (
        "Write a polite email asking my landlord to fix a leaking tap.",
        "Write a short story about a dog that gets lost at a train station.",
        "Write a product description for a steel water bottle.",
    ),
    "summary": (
        "Summarize this: The town library will close on 3 March for six weeks while its roof is "
        "replaced. Books can still be returned at the post office, and no late fees will be "
        "charged. A mobile library will stop at the market square on Tuesdays and Saturdays.",
        "List the main points of these notes: Sales rose in the spring, mostly online. Two "
        "suppliers were late, which delayed the new range by a month. The team agreed to find a "
        "third supplier and to hire one more person for customer support before the autumn.",
        "Put this in simpler words: Honeybees communicate the location of food through a dance. "
        "The angle of the dance gives the direction relative to the sun, and its duration "
        "indicates the distance. Other bees follow the dancer and then fly out to the same place.",
    ),
}

BUILT_IN = [TaskPrompt(kind, prompt) for kind, prompts in PROMPTS.items() for prompt in prompts]
