allow: {code: true}  # the rewards are in a Python file
