"""Place a bank's new questions on a map of earlier ones, of which only a few have a topic.

One topic is missing from the reference, so the model must find those questions novel. They are
then labelled and added, and the map keeps its layout.
"""

from pathlib import Path

import numpy as np
import pandas as pd

import keras_nntrf as nntrf

folder = Path(__file__).with_name("data")
questions = pd.read_csv(folder / "questions.csv")
vectors = pd.DataFrame(np.load(folder / "questions.npy")).add_prefix("e")
shown = vectors.assign(text=questions.text)  # the model ignores the text, but the page shows it
topics = questions.topic

is_query, is_new_topic = questions.index % 4 == 0, topics == max(topics)
in_reference = ~is_query & ~is_new_topic
is_labeled = questions.index.isin(questions[in_reference].groupby("topic").head(10).index)

model = nntrf.auto_pipeline(
    vectors[is_labeled],
    topics[is_labeled],
    unlabeled=vectors[in_reference & ~is_labeled],
    size=2,
    seed=0,
)
query = vectors[is_query]
is_right = model.predictor.decode(model(query)) == topics[is_query]
is_flagged, is_new = model.novelty(query) > 0.95, is_new_topic[is_query]
print(f"On the known topics, the accuracy is {is_right[~is_new].mean():.0%}.")
print(f"Flagged: {is_flagged[is_new].mean():.0%} of the new topic's questions,")
print(f"and {is_flagged[~is_new].mean():.0%} of the others.")

_, positions = model.neighbors(query[:1], k=3)
print("Question:", questions.text[is_query].iloc[0])
print("Most like:", *questions.text[is_labeled].iloc[positions[0]], sep="\n  ")

page = nntrf.plots.explore(
    model, shown[is_labeled], topics[is_labeled], query=shown[is_query], hover=["text"]
)
page.write_html("questions.html")

# The flagged questions get their topics, and join the labelled ones.
is_labeled[np.flatnonzero(is_query)[is_flagged]] = True
updated = nntrf.auto_pipeline(
    vectors[is_labeled],
    topics[is_labeled],
    unlabeled=vectors[in_reference & ~is_labeled],
    align_to=model,
    seed=0,
)
before, after = model.embed(vectors[in_reference]), updated.embed(vectors[in_reference])
moved = np.sqrt(((after - before) ** 2).mean(axis=0).sum() / before.var(axis=0).sum())
unseen = is_new_topic & ~is_query
found = np.mean(updated.predictor.decode(updated(vectors[unseen])) == max(topics))
print(f"The update moved the reference by {moved:.0%} of its spread.")
print(f"It recognises {found:.0%} of further questions on the new topic.")
