package main

import (
	"bytes"
	"fmt"
	"html"
	"time"
)

const (
	plotWidth, panelHeight = 760, 290
	left, right            = 52, 620 // bounds of the curves; their names are to the right
	top, bottom            = 64, 250

	blue, orange, green, grey = "#2563eb", "#ea580c", "#059669", "#6b7280"
)

// panel is a set of curves over time, with a y axis from zero to maximum.
type panel struct {
	title                 string
	maximum, tickInterval float64
	annotations           []annotation
	curves                []curve
}

type annotation struct {
	at   time.Duration
	text string
}

type curve struct {
	*series
	name, colour string // a grey curve is a dashed reference line
}

// drawPlot draws panels one above the other, as SVG.
func drawPlot(panels []panel) []byte {
	var svg bytes.Buffer
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" font-family="system-ui, sans-serif" font-size="13">
<rect width="100%%" height="100%%" fill="#fff"/>
`, plotWidth, panelHeight*len(panels))
	for i := range panels {
		fmt.Fprintf(&svg, "<g transform=\"translate(0 %d)\">\n", i*panelHeight)
		panels[i].drawAxes(&svg)
		panels[i].drawCurves(&svg)
		svg.WriteString("</g>\n")
	}
	svg.WriteString("</svg>\n")
	return svg.Bytes()
}

func (p *panel) getDuration() time.Duration {
	return time.Duration(len(p.curves[0].values)) * sampleInterval
}

func (p *panel) getX(at time.Duration) float64 {
	return left + (right-left)*float64(at)/float64(p.getDuration())
}

func (p *panel) getY(value float64) float64 {
	return bottom - (bottom-top)*min(value, p.maximum)/p.maximum
}

func (p *panel) drawAxes(svg *bytes.Buffer) {
	fmt.Fprintf(svg, "<text x=\"16\" y=\"26\" font-size=\"14\" font-weight=\"600\">%s</text>\n", html.EscapeString(p.title))
	for value := 0.0; value <= p.maximum; value += p.tickInterval {
		fmt.Fprintf(svg, `<path d="M%d %.0fH%d" stroke="#e5e7eb"/>`, left, p.getY(value), right)
		drawLabel(svg, left-8, p.getY(value)+4, "end", grey, fmt.Sprint(value))
	}
	for at := time.Duration(0); at <= p.getDuration(); at += 5 * time.Second {
		drawLabel(svg, p.getX(at), bottom+20, "middle", grey, fmt.Sprint(at.Seconds(), " s"))
	}
	for _, e := range p.annotations {
		fmt.Fprintf(svg, `<path d="M%.0f %dV%d" stroke="#9ca3af"/>`, p.getX(e.at), top-24, bottom)
		drawLabel(svg, p.getX(e.at)+5, top-13, "start", "#111827", e.text)
	}
}

// drawCurves labels each curve at its end, or below the previous label if they would overlap.
func (p *panel) drawCurves(svg *bytes.Buffer) {
	nameY := 0.0
	for _, c := range p.curves {
		dashes := "none"
		if c.colour == grey {
			dashes = "5 4"
		}
		fmt.Fprintf(svg, `<polyline fill="none" stroke="%s" stroke-width="2" stroke-linejoin="round" stroke-dasharray="%s" points="`, c.colour, dashes)
		for i, value := range c.values {
			fmt.Fprintf(svg, "%.0f,%.0f ", p.getX(time.Duration(i+1)*sampleInterval), p.getY(value))
		}
		svg.WriteString("\"/>\n")
		nameY = max(nameY+16, p.getY(c.getRecentMean(time.Second))+4)
		drawLabel(svg, right+8, nameY, "start", c.colour, c.name)
	}
}

func drawLabel(svg *bytes.Buffer, x, y float64, anchor, colour, text string) {
	fmt.Fprintf(svg, "<text x=\"%.0f\" y=\"%.0f\" text-anchor=\"%s\" fill=\"%s\">%s</text>\n", x, y, anchor, colour, html.EscapeString(text))
}
