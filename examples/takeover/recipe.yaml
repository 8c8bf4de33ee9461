# An application asks a large model today. A small one learns from that traffic, and takes over what it is sure of.
# Put your provider in site.yaml. Then, in this folder, each in a terminal of its own:
#
#   tunelathe serve router@production --site site.yaml --fallback endpoint:big --audit 0.1 --log requests
#   tunelathe up --site site.yaml
#
# Point the application at http://127.0.0.1:8000/v1, and see what that saves:
#
#   tunelathe traffic requests
name: router
data:
  train: {source: requests, teacher: {endpoint: big}}
defer: {max_error: 0.02}
gate: {min_coverage: 0.5}
