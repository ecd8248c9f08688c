package main

import (
	"bytes"
	"fmt"
	"html"
	"io"
	"slices"
	"strings"
)

// results holds each scenario's measurements, by round.
type results map[string][]measurement

func computeMedian(n int, value func(round int) float64) float64 {
	values := make([]float64, n)
	for i := range values {
		values[i] = value(i)
	}
	slices.Sort(values)
	return (values[(n-1)/2] + values[n/2]) / 2
}

func (r results) getMedian(name string, value func(measurement) float64) float64 {
	return computeMedian(len(r[name]), func(round int) float64 { return value(r[name][round]) })
}

func getRate(m measurement) float64 { return m.rate }

// printTable writes a Markdown table of medians.
func (r results) printTable(w io.Writer, selected []*scenario) {
	fmt.Fprintln(w, "| Scenario | Calls/s | p50 ms | p99 ms | CPU µs a call: load + server + store | Server MB | Ratio |")
	fmt.Fprintln(w, "|---|--:|--:|--:|--:|--:|---|")
	for _, s := range selected {
		cpu := make([]string, 3)
		for i := range cpu {
			cpu[i] = fmt.Sprintf("%.1f", r.getMedian(s.name, func(m measurement) float64 { return m.cpu[i].Seconds() * 1e6 }))
		}
		fmt.Fprintf(w, "| %s | %s | %.2f | %.2f | %s | %.0f | %s |\n", s.title, formatRate(r.getMedian(s.name, getRate)),
			r.getMedian(s.name, func(m measurement) float64 { return m.p50.Seconds() * 1e3 }),
			r.getMedian(s.name, func(m measurement) float64 { return m.p99.Seconds() * 1e3 }),
			strings.Join(cpu, " + "),
			r.getMedian(s.name, func(m measurement) float64 { return float64(m.residentBytes) / 1e6 }),
			r.formatRatios(s))
	}
	if len(r["client"]) > 0 {
		fmt.Fprintf(w, "\nA settled reservation took %.0f bytes on disk and %.0f of WAL.\n",
			r.getMedian("client", func(m measurement) float64 { return float64(m.diskBytes) }),
			r.getMedian("client", func(m measurement) float64 { return float64(m.walBytes) }))
	}
}

// formatRatios computes each ratio within a round, where both scenarios have the most similar
// noise.
func (r results) formatRatios(s *scenario) string {
	var ratios []string
	for _, t := range s.targets {
		measurements, references := r[s.name], r[t.reference]
		if len(references) == 0 {
			continue
		}
		ratio := computeMedian(len(measurements), func(round int) float64 { return measurements[round].rate / references[round].rate })
		text := fmt.Sprintf("%.2f × %s", ratio, t.reference)
		switch {
		case ratio < t.minRatio:
			text += fmt.Sprintf(" (**misses** %.2g)", t.minRatio)
		case t.minRatio > 0:
			text += fmt.Sprintf(" (meets %.2g)", t.minRatio)
		}
		ratios = append(ratios, text)
	}
	return strings.Join(ratios, ", ")
}

// formatRate rounds n to hundreds, since the other digits are noise: "61,200".
func formatRate(n float64) string {
	hundreds := int(n/100 + 0.5)
	if hundreds < 10 {
		return fmt.Sprintf("%.0f", n)
	}
	return fmt.Sprintf("%d,%d00", hundreds/10, hundreds%10)
}

// drawChart returns an SVG bar chart of the headline scenarios that have more than one caller.
func (r results) drawChart(selected []*scenario) []byte {
	const width, labelWidth, barWidth, rowHeight, top = 760, 250, 420, 34, 48
	bars := slices.DeleteFunc(slices.Clone(selected), func(s *scenario) bool { return s.group != "headline" && s.group != "transports" || s.callers == 1 })
	slices.SortFunc(bars, func(a, b *scenario) int { return int(r.getMedian(b.name, getRate) - r.getMedian(a.name, getRate)) })

	var svg bytes.Buffer
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" font-family="system-ui, sans-serif" font-size="14">
<rect width="100%%" height="100%%" fill="#fff"/>
<text x="16" y="28" font-weight="600">Calls a second. Blue is durable, grey is not.</text>
`, width, top+rowHeight*len(bars)+8)
	for i, s := range bars {
		y, value, colour := top+i*rowHeight, r.getMedian(s.name, getRate), "#2563eb"
		if strings.HasPrefix(s.name, "envoy") {
			colour = "#9ca3af"
		}
		length := barWidth * value / r.getMedian(bars[0].name, getRate)
		fmt.Fprintf(&svg, `<text x="%d" y="%d" text-anchor="end">%s</text>`, labelWidth-10, y+17, html.EscapeString(s.title))
		fmt.Fprintf(&svg, `<rect x="%d" y="%d" width="%.0f" height="24" rx="3" fill="%s"/>`, labelWidth, y, length, colour)
		fmt.Fprintf(&svg, "<text x=\"%.0f\" y=\"%d\">%s</text>\n", labelWidth+length+8, y+17, formatRate(value))
	}
	svg.WriteString("</svg>\n")
	return svg.Bytes()
}
