"""What `langgraph dev` serves. It needs: pip install 'plangate[studio]'"""

from pathlib import Path

from plangate import Team, build_graph, build_workflow, load_plan

HERE = Path(__file__).parent
team = build_graph(Team.load(HERE / "team.yaml"))
workflow = build_workflow(load_plan(HERE))
