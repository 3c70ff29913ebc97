# Paths and imports start from this file's folder.
knowledge: handbook

orchestrator:
  name: lead
  instructions: You help the staff of a workshop with stock and orders. Be brief.
  delegates: [storekeeper]

specialists:
  - name: storekeeper
    description: Knows what is in stock, and works out how much to reorder.
    tools: ["stockroom:stock"]
    skills: [skills]
