"""The Jinja template of `page.py`. Its policy forbids scripts and requests, whatever the page holds."""

TEMPLATE = """\
{% macro picture(plot, alt) %}
<div class="scroll"><img alt="{{ alt }}" src="{{ plot }}"></div>
{% endmacro %}
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>tokenfeed plan: {{ title }}</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #2b313a; background: #fff; max-width: 920px;
       margin: 0 auto; padding: 28px 20px 56px; }
h1 { font-size: 24px; line-height: 1.25; margin: 0; }
h2 { font-size: 18px; margin: 36px 0 0; }
p { color: #5b6470; margin: 4px 0 12px; }
/* On a phone a plot scrolls sideways, since its letters would be too small if it shrank to fit. */
img { display: block; width: 100%; min-width: 680px; }
.headlines { display: grid; grid-template-columns: repeat(auto-fit, minmax(160px, 1fr)); gap: 12px;
             margin-top: 20px; }
.headlines div { background: #f4f6f8; border-radius: 8px; padding: 12px 16px; color: #5b6470; }
.headlines b { display: block; font-size: 21px; color: #2b313a; }
.batch { display: grid; grid-template-columns: 96px 1fr; margin-bottom: 8px; }
.batch small { color: #5b6470; font-size: 12px; line-height: 1.3; }
.row { position: relative; height: 11px; margin-bottom: 2px; }
.row div, .row i { position: absolute; top: 0; bottom: 0; }
.row .piece { box-shadow: inset -1px 0 #fff; }
.row .piece:hover { outline: 2px solid #2b313a; z-index: 1; }
.row i { background: #fffa; }
.padding { background: repeating-linear-gradient(135deg, #b9bfc7 0 1px, #f4f6f8 1px 4px); }
.key { display: inline-block; width: 12px; height: 12px; border-radius: 2px; margin-right: 6px;
       vertical-align: -1px; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; margin: 8px 0 12px; font-variant-numeric: tabular-nums; }
th, td { text-align: right; padding: 5px 12px; border-bottom: 1px solid #e3e6ea; white-space: nowrap; }
.name { text-align: left; white-space: normal; padding-left: 0; }
.path { overflow-wrap: anywhere; }
.chosen { background: #edf2fa; }
ul, ol { color: #5b6470; font-size: 13px; margin: 0; padding-left: 18px; overflow-wrap: anywhere; }
@media (max-width: 600px) {
  body { padding: 16px 12px 32px; }
  h1 { font-size: 19px; }
  .headlines { grid-template-columns: 1fr 1fr; gap: 8px; }
  .headlines div { padding: 8px 10px; }
  .headlines b { font-size: 16px; overflow-wrap: anywhere; }
  .batch { grid-template-columns: 76px 1fr; }
  table { font-size: 11px; }
  th, td { padding: 4px; }
}
.bar { width: 22% }
.bar div { height: 0.8em; background: #3b6fb6 }
</style>
</head>
<body>
<h1>{{ title }}</h1>
<p>The plan of epoch 0, {{ 'which begins ' if run else '' }}\
with objective {{ objective }} and seed {{ seed }}.</p>
<div class="headlines">
{% for value, name in headlines %}
<div><b>{{ value }}</b>{{ name }}</div>
{% endfor %}
</div>

{% if run %}
<h2>Forks</h2>
<p>The settings and the row length, to the end of the last fork's epoch.</p>
<ol>
{% for title in run.titles %}
<li>{{ title }}
{% endfor %}
</ol>
{{ picture(run.rows, "The row length at each step") }}

{% endif %}
<h2>Rows</h2>
<p>The first rows {{ "at the start and after forks" if run else "of the first batches" }}.
The full width is {{ width }} tokens. Each bar is a piece, in its
source's colour, and pale where its tokens are not labels. <span class="key padding"></span>is padding.
Point at a piece for its file and line.</p>
{% for batch in batches %}
<div class="batch">
<small>{% if batch.epoch %}epoch {{ batch.epoch }}<br>{% endif %}
position {{ batch.position }}{% if batch.rows[1:] %}<br>{{ batch.shape }}{% endif %}</small>
<div>
{% for row in batch.rows %}
<div class="row">
<div class="padding" style="width:{{ batch.width | round(3) }}%"></div>
{% for bar in row %}
<div class="piece" title="{{ bar.hint }}"
 style="left:{{ bar.left | round(3) }}%;width:{{ bar.width | round(3) }}%;background:{{ bar.colour }}">
{%- for left, width in bar.faint %}<i style="left:{{ left | round(2) }}%;width:{{ width | round(2) }}%"></i>
{%- endfor %}</div>
{% endfor %}
</div>
{% endfor %}
</div>
</div>
{% endfor %}

<h2>Sources</h2>
{% if shares %}
<p>Shares of the tokens over the {{ 'run' if run else 'epoch' }}
{%- if not shares.exact %}, from a sample of its buffers{% endif %}.</p>
{{ picture(shares.plot, "Each source's share of the tokens at each step") }}
{% else %}
<p>One source gives all the tokens, at every step.</p>
{% endif %}
{% if run %}
<p>The passes through each source so far. They are exact at each fork and stage,
with straight lines between.</p>
{{ picture(run.passes, "Each source's passes at each step") }}
{% endif %}
<div class="scroll"><table>
<tr><th class="name">source<th>share<th>tokens<th>passes
{% for colour, (share, tokens, passes, name, url) in sources %}
<tr><td class="name path"><span class="key" style="background:{{ colour }}"></span>{{ name }}
<br><small>{{ url }}</small>
<td>{{ share }}<td>{{ tokens }}<td>{{ passes }}
{% endfor %}
</table></div>
{% if groups %}

<h2>Groups</h2>
<p>A group's repeats are its tokens in the run, divided by its stored tokens.</p>
<div class="scroll"><table>
<tr><th class="name">{{ by }}<th>share<th>tokens<th><th>repeats<th>
{% for (share, tokens, repeats, name), first, second in groups %}
<tr><td class="name path">{{ name }}<td>{{ share }}<td>{{ tokens }}
<td class="bar"><div style="width:{{ first | round(2) }}%"></div><td>{{ repeats }}
<td class="bar"><div style="width:{{ second | round(2) }}%"></div>
{% endfor %}
</table></div>
{% endif %}

<h2>Document lengths</h2>
<p>Half of the documents have at most {{ "{:,}".format(lengths.percentile(50)) }} tokens, and 99% at most
{{ "{:,}".format(lengths.percentile(99)) }}.
{% if sources[1:] %}
Each source counts once for each pass.
{% endif %}
{% if not lengths.exact %}
These are estimates from {{ lengths.shards_read }} shards.
{% endif %}
</p>
{{ picture(lengths_plot, "A histogram of document lengths") }}

<h2>Layouts</h2>
<p>Row fill: the fraction of cells that are not padding.
{%- if run %} These are the first settings, without the forks.{% endif %}</p>
{{ picture(fill_plot, "The row fill of each layout") }}
<div class="scroll"><table>
<tr><th>
{% for name in layouts %}
<th{% if name == chosen %} class="chosen"{% endif %}>{{ name }}
{% endfor %}
{% for row in figures %}
<tr><td class="name">{{ row[0] }}
{% for value in row[1:] %}
<td{% if layouts[loop.index0] == chosen %} class="chosen"{% endif %}>{{ value }}
{% endfor %}
{% endfor %}
</table></div>
<ul>
{% for note in notes %}
<li>{{ note }}
{% endfor %}
</ul>
</body>
</html>
"""
