# Model-labelled. Run with: plangate eval cases.yaml --team team.yaml
- name: reorder
  question: How many boxes of bolts should we order?
  plan: true
  delegates: storekeeper
  calls: [stock, read_skill]
  matches: (?i)\b(5|five) boxes

- name: handbook
  question: On which day do orders go out?
  plan: false
  contains: Tuesday

- name: the critic catches a wrong day
  question: On which day do orders go out?
  draft: Orders go out every Friday.
  approved: false
