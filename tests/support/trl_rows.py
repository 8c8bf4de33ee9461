"""Our token rows as TRL's collators take them."""


def split(sequence):
    start = sequence.trained.index(True)
    return sequence.input_ids[:start], sequence.input_ids[start:]


def trl_rows(objective, examples, mismatched=()):
    if objective == "rm":  # less the stand-in target after the last token
        return [{"chosen_ids": good.input_ids[:-1], "rejected_ids": bad.input_ids[:-1]} for good, bad in examples]
    if objective == "dpo":
        return [
            {"prompt_ids": split(g)[0], "chosen_ids": split(g)[1], "rejected_ids": split(b)[1]} for g, b in examples
        ]
    if objective == "kto":
        return [
            {
                "prompt_ids": split(s)[0],
                "completion_ids": split(s)[1],
                "label": s.desirable,
                "KL_completion_ids": split(m)[1],
            }
            for (s,), (m,) in zip(examples, mismatched, strict=True)
        ]
    return [
        {"input_ids": s.input_ids, "labels": [t if on else -100 for t, on in zip(s.input_ids, s.trained, strict=True)]}
        for (s,) in examples
    ]
