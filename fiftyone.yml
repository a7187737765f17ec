name: "@dualmem/dualmem"
version: 0.2.0
description: Clean an open-world detector's unknown boxes, within a budget of lost novel objects
license: Apache-2.0
fiftyone:
  version: ">=1.22"
js_bundle: panels/review/bundle.js
operators:
  - run
  - discover
  - detect
  - import_predictions
  - tag_unknowns
  - compute_embeddings
  - fit_filter
  - apply_filter
  - evaluate_filter
  - export_kept
  - build_queue
  - search_queue
  - review_desk
  - recalibrate_filter
  - compare_methods
  - audit
  - save_filter
  - load_filter
  - index_embeddings
  - manage_runs
  - compare_runs
  - open_world_metric
  - hand_off
  - take_back
  - complete_classes
  - accept_in_bulk
  - finish_images
  - check_training_set
  - promote
  - export_training_set
panels:
  - dualmem_stream
  - dualmem_separability
  - dualmem_budget
  - dualmem_why
  - dualmem_methods
