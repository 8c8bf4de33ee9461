allow: {code: true}  # the reward is a Python file
